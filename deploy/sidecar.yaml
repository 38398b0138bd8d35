# For teams that keep their own router: tailgate in each vLLM pod, measuring and changing nothing.
# Copy the label, the init container and the volumes into your Deployment, and have the router send
# requests to port 8080. Keep its health checks and scrapes on vLLM's 8000: on 8080, /health is tailgate's.
#
# All pods forward their records to one PostgreSQL, so that a report can compare the replicas. It and
# the analysis pod, which runs `tailgate watch`, are at the end of this file. To use a database of your
# own, delete the three objects called tailgate-postgres, and change TAILGATE_RECORDS twice.
#
# For alerts, have Prometheus scrape the port named admin on the pods that have the label
# tailgate-postgres: client, and load helm/tailgate/files/alerts.yaml.
#
# Make the keys first. All pods share them, so that a user has one fingerprint:
#   kubectl create secret generic tailgate --from-literal=fingerprint-key="$(openssl rand -hex 24)" \
#     --from-literal=admin-token="$(openssl rand -hex 24)"
#   kubectl create secret generic tailgate-postgres --from-literal=password="$(openssl rand -hex 24)"
#
# Then, for a report or the UI:
#   kubectl exec deployment/tailgate-ui -- tailgate report
#   kubectl port-forward deployment/tailgate-ui 8090
apiVersion: apps/v1
kind: Deployment
metadata:
  name: qwen
spec:
  replicas: 2
  selector:
    matchLabels: {app: qwen}
  template:
    metadata:
      labels:
        app: qwen
        tailgate-postgres: client  # the database's NetworkPolicy lets these in
    spec:
      enableServiceLinks: false
      terminationGracePeriodSeconds: 330
      securityContext:
        runAsNonRoot: true
        runAsUser: 65532
        fsGroup: 65532
        seccompProfile: {type: RuntimeDefault}
      initContainers:
        - name: tailgate
          image: localhost/tailgate:0.1.0  # your own build of the Dockerfile
          restartPolicy: Always  # a sidecar: it starts before vLLM and is stopped after it
          command:
            - sh
            - -c
            - printenv SETTINGS > "$TAILGATE_CONFIG" && exec tailgate serve
          env:
            - name: POD
              valueFrom:
                fieldRef: {fieldPath: metadata.name}
            - name: NODE
              valueFrom:
                fieldRef: {fieldPath: spec.nodeName}
            # In a variable, where Kubernetes fills in the names that tell replicas apart.
            - name: SETTINGS
              value: |
                listen: 0.0.0.0:8080
                admin_listen: 0.0.0.0:9464
                shutdown: {drain: 5s}
                fingerprint_key_env: FINGERPRINT_KEY
                admin_token_env: ADMIN_TOKEN
                pools:
                  - name: qwen
                    observe: true
                    replicas:
                      - {url: "http://127.0.0.1:8000", name: "$(POD)", labels: {node: "$(NODE)"}}
            - {name: TAILGATE_CONFIG, value: /var/lib/tailgate/tailgate.yaml}
            # Records wait here while PostgreSQL is away.
            - {name: TAILGATE_RECORDS_SPOOL, value: /var/lib/tailgate/tailgate.db}
            - {name: TAILGATE_RECORDS, value: "postgresql://tailgate@tailgate-postgres/tailgate"}
            - name: PGPASSWORD
              valueFrom:
                secretKeyRef: {name: tailgate-postgres, key: password}
            - name: FINGERPRINT_KEY
              valueFrom:
                secretKeyRef: {name: tailgate, key: fingerprint-key}
            - name: ADMIN_TOKEN
              valueFrom:
                secretKeyRef: {name: tailgate, key: admin-token}
          ports:
            - {name: tailgate, containerPort: 8080}
            - {name: admin, containerPort: 9464}
          startupProbe:
            httpGet: {path: /healthz, port: admin}
            periodSeconds: 1
            failureThreshold: 120
          readinessProbe:
            httpGet: {path: /readyz, port: admin}
            timeoutSeconds: 5
          resources:
            requests: {cpu: 250m, memory: 1Gi}
            limits: {memory: 1Gi}
          securityContext:
            allowPrivilegeEscalation: false
            readOnlyRootFilesystem: true
            capabilities: {drop: [ALL]}
          volumeMounts:
            - {name: records, mountPath: /var/lib/tailgate}
      containers:
        # Stands for your own vLLM container, which needs no change.
        - name: vllm
          image: localhost/your-vllm
          ports:
            - {name: vllm, containerPort: 8000}
          readinessProbe:
            httpGet: {path: /health, port: vllm}
          securityContext:
            allowPrivilegeEscalation: false
            capabilities: {drop: [ALL]}
      volumes:
        - name: records
          emptyDir: {}
---
apiVersion: v1
kind: Service
metadata:
  name: qwen
spec:
  selector: {app: qwen}
  ports:
    - {name: http, port: 80, targetPort: 8080}
---
apiVersion: apps/v1
kind: Deployment
metadata:
  name: tailgate-ui
spec:
  selector:
    matchLabels: {app: tailgate-ui}
  template:
    metadata:
      labels: {app: tailgate-ui, tailgate-postgres: client}
    spec:
      automountServiceAccountToken: false
      enableServiceLinks: false
      securityContext:
        runAsNonRoot: true
        runAsUser: 65532
        runAsGroup: 65532
        fsGroup: 65532
        fsGroupChangePolicy: OnRootMismatch
        seccompProfile: {type: RuntimeDefault}
      containers:
        - name: analysis
          image: localhost/tailgate:0.1.0
          command:
            - sh
            - -c
            - >-
              printenv SETTINGS > "$TAILGATE_CONFIG" &&
              exec tailgate watch --since 2h --metrics-listen 0.0.0.0:9464
          env:
            - name: SETTINGS
              value: |
                fingerprint_key_env: FINGERPRINT_KEY
                admin_token_env: ADMIN_TOKEN
            - {name: TAILGATE_CONFIG, value: /tmp/tailgate.yaml}
            - {name: MPLCONFIGDIR, value: /tmp/matplotlib}
            - {name: TAILGATE_RECORDS, value: "postgresql://tailgate@tailgate-postgres/tailgate"}
            - name: PGPASSWORD
              valueFrom:
                secretKeyRef: {name: tailgate-postgres, key: password}
            - name: FINGERPRINT_KEY
              valueFrom:
                secretKeyRef: {name: tailgate, key: fingerprint-key}
            - name: ADMIN_TOKEN
              valueFrom:
                secretKeyRef: {name: tailgate, key: admin-token}
          ports:
            - {name: admin, containerPort: 9464}
          readinessProbe:
            httpGet: {path: /healthz, port: admin}
            timeoutSeconds: 10
          resources:
            requests: {cpu: 500m, memory: 1Gi}
            limits: {memory: 2Gi}
          securityContext:
            allowPrivilegeEscalation: false
            readOnlyRootFilesystem: true
            capabilities: {drop: [ALL]}
          volumeMounts:
            - {name: tmp, mountPath: /tmp}
      volumes:
        - name: tmp
          emptyDir: {}
---
apiVersion: apps/v1
kind: StatefulSet
metadata:
  name: tailgate-postgres
spec:
  serviceName: tailgate-postgres
  selector:
    matchLabels: {app: tailgate-postgres}
  template:
    metadata:
      labels: {app: tailgate-postgres}
    spec:
      terminationGracePeriodSeconds: 90
      automountServiceAccountToken: false
      enableServiceLinks: false
      securityContext:
        runAsNonRoot: true
        runAsUser: 999
        runAsGroup: 999
        fsGroup: 999
        fsGroupChangePolicy: OnRootMismatch
        seccompProfile: {type: RuntimeDefault}
      containers:
        - name: postgres
          image: docker.io/library/postgres:15-bookworm
          command:
            - sh
            - -c
            - |
              # The image's own entry point would make the gateways superusers, and would read the password only
              # once, so that a new Secret would lock them out.
              set -eu
              run_sql() {
                postgres --single -j -D "$1" -c exit_on_error=on -c log_min_error_statement=panic postgres >/dev/null
              }

              if [ ! -d "$PGDATA" ]; then
                # It is made under another name, so that a pod that is killed halfway starts afresh.
                new=$PGDATA.new
                rm -rf "$new"
                initdb --pgdata "$new" --encoding UTF8 --locale C --auth reject --no-instructions
                printf 'local all all peer\nhost tailgate tailgate all scram-sha-256\n' >"$new/pg_hba.conf"
                echo 'CREATE ROLE tailgate LOGIN' | run_sql "$new"
                echo 'CREATE DATABASE tailgate OWNER tailgate' | run_sql "$new"
                mv "$new" "$PGDATA"
              fi
              chmod 700 "$PGDATA" # Kubernetes may open a volume to its group, which PostgreSQL refuses.
              rm -f "$PGDATA/postmaster.pid" # After a crash it names process 1, which is this shell.
              printf 'ALTER ROLE tailgate PASSWORD $quote$%s$quote$' "$PASSWORD" | run_sql "$PGDATA"

              # Gateways keep the records to half of the room. The rest is for the log, and for deleted rows
              # until a vacuum frees them. Parallel queries could outgrow a container's 64 MB of /dev/shm.
              disk_mb=$(df -m --output=size "$PGDATA" | tail -n 1)
              room_mb=$((disk_mb - 128)) # PostgreSQL needs that much for itself.
              exec postgres -c listen_addresses='*' -c max_parallel_workers_per_gather=0 \
                -c tailgate.max_size=$((room_mb / 2))MB -c max_wal_size=$((32 + room_mb / 16))MB \
                -c autovacuum_vacuum_scale_factor=0.05
          env:
            - {name: PGDATA, value: /var/lib/postgresql/data/tailgate}
            - name: PASSWORD
              valueFrom:
                secretKeyRef: {name: tailgate-postgres, key: password}
          ports:
            - {name: postgres, containerPort: 5432}
          readinessProbe:
            exec: {command: [pg_isready, --quiet]}
            timeoutSeconds: 5
          resources:
            requests: {cpu: 250m, memory: 1Gi}
            limits: {memory: 1Gi}
          securityContext:
            allowPrivilegeEscalation: false
            readOnlyRootFilesystem: true
            capabilities: {drop: [ALL]}
          volumeMounts:
            - {name: records, mountPath: /var/lib/postgresql/data}
            - {name: socket, mountPath: /var/run/postgresql}
      volumes:
        - name: socket
          emptyDir: {}
  volumeClaimTemplates:
    - metadata:
        name: records
      spec:
        accessModes: [ReadWriteOnce]
        resources:
          requests: {storage: 50Gi}
---
apiVersion: v1
kind: Service
metadata:
  name: tailgate-postgres
spec:
  selector: {app: tailgate-postgres}
  ports:
    - {name: postgres, port: 5432}
---
apiVersion: networking.k8s.io/v1
kind: NetworkPolicy
metadata:
  name: tailgate-postgres
spec:
  podSelector:
    matchLabels: {app: tailgate-postgres}
  ingress:
    - ports: [{port: 5432}]
      from:
        - podSelector:
            matchLabels: {tailgate-postgres: client}

{{- if include "tailgate.runsPostgres" . }}
{{- $name := include "tailgate.postgresName" . }}
{{- $postgres := include "tailgate.postgres" . | fromJson }}
{{- $metadata := include "tailgate.metadata" (dict "root" . "name" $name) }}
apiVersion: apps/v1
kind: StatefulSet
{{ $metadata }}
spec:
  serviceName: {{ $name }}
  podManagementPolicy: Parallel  # so that a pod that never gets ready doesn't block a rollback
  selector:
    matchLabels: {{- include "tailgate.postgresLabels" . | nindent 6 }}
  template:
    metadata: {{- include "tailgate.podMetadata" (dict "root" . "labels" "tailgate.postgresLabels") | nindent 6 }}
    spec:
      automountServiceAccountToken: false
      terminationGracePeriodSeconds: 90  # for the last checkpoint
      containers:
        - name: postgres
          image: {{ quote $postgres.image }}
          {{- include "tailgate.containerSecurity" . | nindent 10 }}
          command:
            - sh
            - -c
            - | {{- .Files.Get "files/start-postgres.sh" | trim | nindent 14 }}
          env:
            - {name: PGDATA, value: /var/lib/postgresql/data/tailgate}
            {{- include "tailgate.fromSecret" (list "PASSWORD" $postgres.password) | nindent 12 }}
          ports:
            - {name: postgres, containerPort: 5432}
          # It has no liveness probe, which could keep interrupting a long recovery.
          readinessProbe:
            exec: {command: [pg_isready, --quiet]}
            timeoutSeconds: 5
          resources: {{- toYaml $postgres.resources | nindent 12 }}
          volumeMounts:
            - {name: records, mountPath: /var/lib/postgresql/data}
            - {name: socket, mountPath: /var/run/postgresql}
      {{- /* 999 is the image's user postgres. */}}
      {{- include "tailgate.podSpec" (dict "root" . "user" 999) | nindent 6 }}
      volumes:
        - name: socket
          emptyDir: {}
  {{- include "tailgate.recordsVolume" (dict "root" . "size" $postgres.size) }}
---
apiVersion: v1
kind: Service
{{ $metadata }}
spec:
  selector: {{- include "tailgate.postgresLabels" . | nindent 4 }}
  ports:
    - {name: postgres, port: 5432, targetPort: postgres}
{{- if not .Values.postgres.password }}
{{- $kept := (lookup "v1" "Secret" .Release.Namespace $name).data | default dict }}
---
# Like the database's volume, this outlives the release.
apiVersion: v1
kind: Secret
{{ include "tailgate.metadata" (dict "root" . "name" $name "annotations" (dict "helm.sh/resource-policy" "keep")) }}
data:
  password: {{ $kept.password | default (randAlphaNum 48 | b64enc) }}
{{- end }}
{{- end }}

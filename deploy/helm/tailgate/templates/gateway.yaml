{{- if not (.Values.watch).alone }}
{{- $name := include "tailgate.name" . }}
apiVersion: apps/v1
kind: StatefulSet
{{ include "tailgate.metadata" (dict "root" .) }}
spec:
  {{- if not .Values.autoscaling.enabled }}
  replicas: {{ .Values.replicas }}
  {{- end }}
  serviceName: {{ $name }}-pods
  podManagementPolicy: Parallel  # so that a pod that never gets ready doesn't block a rollback
  # A new pod must be getting traffic before the next one goes.
  minReadySeconds: {{ include "tailgate.preStopSeconds" . }}
  selector:
    matchLabels: {{- include "tailgate.gatewayLabels" . | nindent 6 }}
  template:
    metadata: {{- include "tailgate.podMetadata" (dict "root" . "labels" "tailgate.gatewayLabels") | nindent 6 }}
    spec:
      serviceAccountName: {{ $name }}
      terminationGracePeriodSeconds: {{ include "tailgate.graceSeconds" . }}
      topologySpreadConstraints:
        {{- range list "topology.kubernetes.io/zone" "kubernetes.io/hostname" }}
        - topologyKey: {{ . }}
          maxSkew: 1
          whenUnsatisfiable: ScheduleAnyway
          labelSelector:
            matchLabels: {{- include "tailgate.gatewayLabels" $ | nindent 14 }}
        {{- end }}
      containers:
        - name: gateway
          {{- include "tailgate.container" . | nindent 10 }}
          command: [tailgate, serve]
          env: {{- include "tailgate.gatewayEnv" . | nindent 12 }}
          ports:
            - {name: http, containerPort: 8080}
            - {name: admin, containerPort: 9464}
          startupProbe:
            httpGet: {path: /healthz, port: admin}
            periodSeconds: 1
            timeoutSeconds: 5
            failureThreshold: 120
          readinessProbe:
            httpGet: {path: /readyz, port: admin}
            periodSeconds: 5
            timeoutSeconds: 5
          # Patient, since a restart cuts every stream of a gateway that may only be busy.
          livenessProbe:
            httpGet: {path: /healthz, port: admin}
            periodSeconds: 10
            timeoutSeconds: 10
            failureThreshold: 6
          lifecycle:
            preStop:
              sleep: {seconds: {{ include "tailgate.preStopSeconds" . }}}
          resources: {{- toYaml .Values.resources | nindent 12 }}
          volumeMounts:
            - {name: records, mountPath: /var/lib/tailgate}
            {{- include "tailgate.mounts" . | nindent 12 }}
      {{- include "tailgate.podSpec" (dict "root" . "user" 65532) | nindent 6 }}
      volumes: {{- include "tailgate.volumes" . | nindent 8 }}
  {{- include "tailgate.recordsVolume" (dict "root" . "size" .Values.records.size) }}
{{- end }}

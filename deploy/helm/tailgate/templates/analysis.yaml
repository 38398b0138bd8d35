{{- $watch := include "tailgate.watch" . | fromJson -}}
{{- $listen := get (dict "deployment" "0.0.0.0:8090" "container" "127.0.0.1:8090") .Values.ui.mode -}}
# `watch`, its UI and all commands run here, so that a large report can't take a gateway's memory.
apiVersion: apps/v1
kind: Deployment
{{ include "tailgate.metadata" (dict "root" . "suffix" "ui") }}
spec:
  selector:
    matchLabels: {{- include "tailgate.uiLabels" . | nindent 6 }}
  template:
    metadata: {{- include "tailgate.podMetadata" (dict "root" . "labels" "tailgate.uiLabels") | nindent 6 }}
    spec:
      serviceAccountName: {{ include "tailgate.name" . }}
      automountServiceAccountToken: {{ $watch.alone }}  # to discover the engines
      containers:
        - name: analysis
          {{- include "tailgate.container" . | nindent 10 }}
          command:
            - tailgate
            - watch
            - --metrics-listen=0.0.0.0:9464
            - {{ print "--public-url=" $watch.publicUrl | quote }}
            {{- with $listen }}
            - --listen={{ . }}
            - --since={{ $.Values.ui.since }}
            {{- else }}
            - --no-ui
            {{- end }}
            {{- if $watch.webhook }}
            - --webhook-env=WEBHOOK_URL
            {{- end }}
            {{- if $watch.alone }}
            - --otlp-grpc=0.0.0.0:4317
            - --otlp-http=0.0.0.0:4318
            - --otlp-token-env=OTLP_TOKEN
            {{- end }}
          ports:
            - {name: admin, containerPort: 9464}
            {{- if eq .Values.ui.mode "deployment" }}
            - {name: ui, containerPort: 8090}
            {{- end }}
            {{- if $watch.alone }}
            - {name: otlp-grpc, containerPort: 4317}
            - {name: otlp-http, containerPort: 4318}
            {{- end }}
          readinessProbe:
            httpGet: {path: /healthz, port: admin}
            timeoutSeconds: 10
          # Patient, since a report in this container may take all of its CPU.
          livenessProbe:
            httpGet: {path: /healthz, port: admin}
            periodSeconds: 30
            timeoutSeconds: 20
            failureThreshold: 6
          env:
            # `watch` reads its settings only when it starts, so a change to them restarts it.
            {{- $read := list .Values.settings }}
            {{- if $watch.alone }}
              {{- $read = concat $read (list (include "tailgate.pools" .) .Values.records.retention) }}
            {{- end }}
            - {name: SETTINGS_SUM, value: {{ toJson $read | sha256sum | quote }}}
            - {name: MPLCONFIGDIR, value: /tmp/matplotlib}
            - name: POLARS_MAX_THREADS
              valueFrom:
                resourceFieldRef: {resource: limits.cpu}
            {{- include "tailgate.storeEnv" . | nindent 12 }}
            {{- with $watch.webhook }}
            {{- include "tailgate.fromSecret" (list "WEBHOOK_URL" .) | nindent 12 }}
            {{- end }}
            {{- if $watch.alone }}
            {{- include "tailgate.fromSecret" (list "OTLP_TOKEN" $watch.otlpToken) | nindent 12 }}
            {{- include "tailgate.poolKeysEnv" . | nindent 12 }}
            {{- end }}
          resources: {{- toYaml .Values.analysis.resources | nindent 12 }}
          volumeMounts: {{- include "tailgate.mounts" . | nindent 12 }}
      {{- include "tailgate.podSpec" (dict "root" . "user" 65532) | nindent 6 }}
      volumes: {{- include "tailgate.volumes" . | nindent 8 }}
{{- if eq .Values.ui.mode "deployment" }}
---
apiVersion: v1
kind: Service
{{ include "tailgate.metadata" (dict "root" . "suffix" "ui") }}
spec:
  selector: {{- include "tailgate.uiLabels" . | nindent 4 }}
  ports:
    - {name: ui, port: 8090, targetPort: ui}
{{- end }}
{{- if $watch.alone }}
---
apiVersion: v1
kind: Service
{{ include "tailgate.metadata" (dict "root" . "suffix" "otlp") }}
spec:
  selector: {{- include "tailgate.uiLabels" . | nindent 4 }}
  ports:
    - {name: grpc, port: 4317, targetPort: otlp-grpc, appProtocol: grpc}
    - {name: http, port: 4318, targetPort: otlp-http}
{{- end }}

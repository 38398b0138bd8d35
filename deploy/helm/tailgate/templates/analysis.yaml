# The UI and all commands run here, so that a large report can't take a gateway's memory.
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
      automountServiceAccountToken: false
      containers:
        - name: analysis
          {{- include "tailgate.container" . | nindent 10 }}
          {{- if eq .Values.ui.mode "deployment" }}
          command: [tailgate, ui, --listen, "0.0.0.0:8090", --since, {{ quote .Values.ui.since }}]
          ports:
            - {name: ui, containerPort: 8090}
          readinessProbe:
            httpGet: {path: /healthz, port: ui}
            timeoutSeconds: 10
          {{- else if eq .Values.ui.mode "container" }}
          command: [tailgate, ui, --since, {{ quote .Values.ui.since }}]
          {{- else }}
          command: [sh, -c, "trap 'exit 0' TERM; sleep infinity & wait"]
          {{- end }}
          env:
            # The UI reads prices and SLOs only when it starts, so a change to them restarts it.
            - {name: SETTINGS_SUM, value: {{ toJson .Values.settings | sha256sum | quote }}}
            - {name: MPLCONFIGDIR, value: /tmp/matplotlib}
            - name: POLARS_MAX_THREADS
              valueFrom:
                resourceFieldRef: {resource: limits.cpu}
            {{- include "tailgate.storeEnv" . | nindent 12 }}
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

{{- if not (.Values.watch).alone }}
{{- $annotations := deepCopy .Values.service.annotations }}
{{- if eq (include "tailgate.google" .) "ingress" }}
  {{- $_ := set $annotations "cloud.google.com/neg" (toJson (dict "ingress" true)) }}
  {{- $_ = set $annotations "cloud.google.com/backend-config" (toJson (dict "default" (include "tailgate.name" .))) }}
{{- end }}
apiVersion: v1
kind: Service
{{ include "tailgate.metadata" (dict "root" . "annotations" $annotations) }}
spec:
  selector: {{- include "tailgate.gatewayLabels" . | nindent 4 }}
  ports:
    - {name: http, port: {{ .Values.service.port }}, targetPort: http}
---
apiVersion: v1
kind: Service
{{ include "tailgate.metadata" (dict "root" . "suffix" "pods") }}
spec:
  clusterIP: None
  selector: {{- include "tailgate.gatewayLabels" . | nindent 4 }}
  ports:
    - {name: admin, port: 9464, targetPort: admin}
{{- end }}

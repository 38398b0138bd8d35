{{- $kind := include "tailgate.monitoring" . }}
{{- if ne $kind "none" }}
{{- $managed := eq $kind "managed" }}
{{- $api := ternary "monitoring.googleapis.com/v1" "monitoring.coreos.com/v1" $managed }}
{{- $metadata := include "tailgate.metadata" (dict "root" . "labels" .Values.monitoring.labels) }}
apiVersion: {{ $api }}
kind: {{ ternary "PodMonitoring" "PodMonitor" $managed }}
{{ $metadata }}
spec:
  selector:
    matchLabels: {{- include "tailgate.releaseLabels" . | nindent 6 }}
    matchExpressions:
      - {key: app.kubernetes.io/component, operator: In, values: [gateway, ui]}
  {{ ternary "endpoints" "podMetricsEndpoints" $managed }}:
    - {port: admin, path: /metrics, interval: {{ .Values.monitoring.interval }}}
{{- if .Values.monitoring.rules }}
---
apiVersion: {{ $api }}
kind: {{ ternary "Rules" "PrometheusRule" $managed }}
{{ $metadata }}
spec: {{- .Files.Get "files/alerts.yaml" | required "the chart lacks files/alerts.yaml" | nindent 2 }}
{{- end }}
{{- end }}

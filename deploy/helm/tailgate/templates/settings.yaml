{{- $pools := list -}}
{{- range $pool := include "tailgate.pools" . | fromJsonArray -}}
  {{- with .apiKey }}{{ $_ := set $pool "api_key_env" (include "tailgate.keyVariable" .) }}{{ end -}}
  {{- $pools = append $pools (omit $pool "apiKey") -}}
{{- end -}}
# Running gateways reload this, so a change to it alone restarts no pod.
apiVersion: v1
kind: ConfigMap
{{ include "tailgate.metadata" (dict "root" .) }}
data:
  tailgate.yaml: |
    {{- if not (.Values.watch).alone }}
    listen: 0.0.0.0:8080
    admin_listen: 0.0.0.0:9464
    {{- end }}
    {{- with .Values.records.retention }}
    records: {retention: {{ toJson . }}}
    {{- end }}
    shutdown: {delay: {{ int .Values.shutdown.delaySeconds }}, drain: {{ int .Values.shutdown.drainSeconds }}}
    fingerprint_key_env: FINGERPRINT_KEY
    admin_token_env: ADMIN_TOKEN
    {{- if .Values.keys.clients }}
    client_keys_env: CLIENT_KEYS
    {{- end }}
    {{- set (deepCopy .Values.settings) "pools" $pools | toYaml | nindent 4 }}

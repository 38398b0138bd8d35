{{- if not (and .Values.keys.fingerprint .Values.keys.adminToken) }}
{{- $kept := (lookup "v1" "Secret" .Release.Namespace (include "tailgate.name" .)).data | default dict }}
# Like the records, whose users and sessions can't be found without it, this outlives the release.
apiVersion: v1
kind: Secret
{{ include "tailgate.metadata" (dict "root" . "annotations" (dict "helm.sh/resource-policy" "keep")) }}
data:
  {{- range list "fingerprint-key" "admin-token" }}
  {{ . }}: {{ get $kept . | default (randAlphaNum 48 | b64enc) }}
  {{- end }}
{{- end }}
{{- if and (.Values.watch).alone (not .Values.watch.otlpToken) }}
{{- $name := (include "tailgate.watch" . | fromJson).otlpToken.secret }}
{{- $kept := (lookup "v1" "Secret" .Release.Namespace $name).data | default dict }}
---
# The engines get this one, so it holds nothing that reads records. They need it to start, so it stays.
apiVersion: v1
kind: Secret
{{ include "tailgate.metadata" (dict "root" . "name" $name "annotations" (dict "helm.sh/resource-policy" "keep")) }}
data:
  token: {{ $kept.token | default (randAlphaNum 48 | b64enc) }}
{{- end }}

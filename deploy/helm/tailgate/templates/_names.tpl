{{/* Short enough for the labels that Kubernetes derives from a StatefulSet's name. */}}
{{- define "tailgate.name" -}}
{{- $name := .Release.Name | replace "." "-" -}}
{{- if not (regexMatch "^[a-z].*" $name) -}}
  {{- $name = print "tailgate-" $name -}}
{{- else if not (contains "tailgate" $name) -}}
  {{- $name = print $name "-tailgate" -}}
{{- end -}}
{{- if gt (len $name) 50 -}}
  {{- $name = print (trunc 43 $name) "-" (sha256sum $name | trunc 6) -}}
{{- end -}}
{{- $name -}}
{{- end -}}

{{- define "tailgate.postgresName" -}}
{{- $name := include "tailgate.name" . -}}
{{- if gt (len $name) 43 -}}
  {{- $name = print (trunc 36 $name) "-" (sha256sum $name | trunc 6) -}}
{{- end -}}
{{- $name }}-postgres
{{- end -}}

{{/* For objects outside the release's namespace, where another release may have the same name. */}}
{{- define "tailgate.uniqueName" -}}
{{ include "tailgate.name" . }}.{{ .Release.Namespace }}
{{- end -}}

{{- define "tailgate.releaseLabels" -}}
app.kubernetes.io/name: tailgate
app.kubernetes.io/instance: {{ .Release.Name | quote }}
{{- end -}}

{{- define "tailgate.gatewayLabels" -}}
{{ include "tailgate.releaseLabels" . }}
app.kubernetes.io/component: gateway
{{- end -}}

{{- define "tailgate.uiLabels" -}}
{{ include "tailgate.releaseLabels" . }}
app.kubernetes.io/component: ui
{{- end -}}

{{- define "tailgate.postgresLabels" -}}
{{ include "tailgate.releaseLabels" . }}
app.kubernetes.io/component: postgres
{{- end -}}

{{/* Takes the root, and optionally name, suffix, namespace, labels and annotations. */}}
{{- define "tailgate.metadata" -}}
metadata:
  name: {{ .name | default (include "tailgate.name" .root) }}{{ with .suffix }}-{{ . }}{{ end }}
  {{- if not .clusterWide }}
  namespace: {{ .namespace | default .root.Release.Namespace | quote }}
  {{- end }}
  labels:
    {{- $ours := include "tailgate.releaseLabels" .root | fromYaml }}
    {{- $_ := set $ours "app.kubernetes.io/version" .root.Chart.AppVersion }}
    {{- merge $ours (.labels | default dict) | toYaml | nindent 4 }}
  {{- with .annotations }}
  annotations: {{- toYaml . | nindent 4 }}
  {{- end }}
{{- end -}}

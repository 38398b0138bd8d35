{{/* What the pods have in common. */}}

{{- define "tailgate.podMetadata" -}}
labels: {{- merge (include .labels .root | fromYaml) .root.Values.podLabels | toYaml | nindent 2 }}
{{- with .root.Values.podAnnotations }}
annotations: {{- toYaml . | nindent 2 }}
{{- end }}
{{- end -}}

{{/* Takes the root and the user's number. */}}
{{- define "tailgate.podSpec" -}}
enableServiceLinks: false
securityContext:
  runAsNonRoot: true
  runAsUser: {{ .user }}
  runAsGroup: {{ .user }}
  fsGroup: {{ .user }}
  fsGroupChangePolicy: OnRootMismatch
  seccompProfile: {type: RuntimeDefault}
{{- with .root.Values.image.pullSecrets }}
imagePullSecrets:
  {{- range . }}
  - name: {{ quote . }}
  {{- end }}
{{- end }}
{{- range $key, $value := pick .root.Values "nodeSelector" "tolerations" "affinity" "priorityClassName" }}
{{- with $value }}
{{ dict $key . | toYaml }}
{{- end }}
{{- end }}
{{- end -}}

{{- define "tailgate.containerSecurity" -}}
securityContext:
  allowPrivilegeEscalation: false
  readOnlyRootFilesystem: true
  capabilities: {drop: [ALL]}
{{- end -}}

{{- define "tailgate.container" -}}
{{- with .Values.image -}}
image: "{{ .repository }}:{{ .tag | default $.Chart.AppVersion }}{{ with .digest }}@{{ . }}{{ end }}"
imagePullPolicy: {{ .pullPolicy }}
{{- end }}
{{ include "tailgate.containerSecurity" . }}
{{- end -}}

{{/* The end of a StatefulSet: one more volume in its pod's list, or a claim. Takes the root and a size. */}}
{{- define "tailgate.recordsVolume" -}}
  {{- if not .root.Values.records.persistent }}
        - name: records
          emptyDir: {}
  {{- else }}
  volumeClaimTemplates:
    - apiVersion: v1
      kind: PersistentVolumeClaim
      metadata:
        name: records
      spec:
        accessModes: [ReadWriteOnce]
        {{- with .root.Values.records.storageClass }}
        storageClassName: {{ quote . }}
        {{- end }}
        resources:
          requests: {storage: {{ .size }}}
  {{- end }}
{{- end -}}

{{- define "tailgate.volumes" -}}
- name: settings
  configMap: {name: {{ include "tailgate.name" . }}}
- name: tmp
  emptyDir: {}
{{- with .Values.extraVolumes }}
{{ toYaml . }}
{{- end }}
{{- end -}}

{{- define "tailgate.mounts" -}}
- {name: settings, mountPath: /etc/tailgate, readOnly: true}
- {name: tmp, mountPath: /tmp}
{{- with .Values.extraVolumeMounts }}
{{ toYaml . }}
{{- end }}
{{- end -}}

{{/* Takes a variable's name and {secret, key}. */}}
{{- define "tailgate.fromSecret" -}}
{{- $source := last . -}}
- name: {{ first . }}
  valueFrom:
    secretKeyRef: {name: {{ quote $source.secret }}, key: {{ quote $source.key }}}
{{- end -}}

{{- define "tailgate.adminToken" -}}
{{- .Values.keys.adminToken | default (dict "secret" (include "tailgate.name" .) "key" "admin-token") | toJson -}}
{{- end -}}

{{/* The store is named here, not in the file, because a change to it needs new pods. */}}
{{- define "tailgate.storeEnv" -}}
{{- $generated := dict "secret" (include "tailgate.name" .) "key" "fingerprint-key" -}}
- {name: TAILGATE_CONFIG, value: /etc/tailgate/tailgate.yaml}
{{ include "tailgate.fromSecret" (list "FINGERPRINT_KEY" (.Values.keys.fingerprint | default $generated)) }}
{{ include "tailgate.fromSecret" (list "ADMIN_TOKEN" (include "tailgate.adminToken" . | fromJson)) }}
- {name: TAILGATE_RECORDS_SPOOL, value: /var/lib/tailgate/tailgate.db}
{{- $postgres := include "tailgate.postgres" . | fromJson }}
{{- if $postgres.urlFrom }}
{{ include "tailgate.fromSecret" (list "TAILGATE_RECORDS" $postgres.urlFrom) }}
{{- else }}
- {name: TAILGATE_RECORDS, value: {{ quote $postgres.url }}}
{{- end }}
{{- with $postgres.password }}
{{ include "tailgate.fromSecret" (list "PGPASSWORD" .) }}
{{- end }}
{{- with .Values.extraEnv }}
{{ toYaml . }}
{{- end }}
{{- end -}}

{{- define "tailgate.poolKeysEnv" -}}
{{- $keys := dict -}}
{{- range include "tailgate.pools" . | fromJsonArray -}}
  {{- with .apiKey }}{{ $_ := set $keys (include "tailgate.keyVariable" .) . }}{{ end -}}
{{- end -}}
{{- range $name, $source := $keys }}
{{ include "tailgate.fromSecret" (list $name $source) }}
{{- end }}
{{- end -}}

{{- define "tailgate.gatewayEnv" -}}
{{- include "tailgate.storeEnv" . }}
{{- with .Values.keys.clients }}
{{ include "tailgate.fromSecret" (list "CLIENT_KEYS" .) }}
{{- end }}
{{- include "tailgate.poolKeysEnv" . }}
{{- with .Values.tracing }}
{{- if or .endpoint .cloudTrace }}
- name: OTEL_EXPORTER_OTLP_ENDPOINT
  value: {{ .endpoint | default "http://opentelemetry-collector.gke-managed-otel.svc.cluster.local:4318" | quote }}
- {name: OTEL_EXPORTER_OTLP_PROTOCOL, value: {{ .protocol }}}
- {name: OTEL_TRACES_SAMPLER, value: parentbased_traceidratio}
- {name: OTEL_TRACES_SAMPLER_ARG, value: {{ quote .sampleRatio }}}
- name: POD_NAME
  valueFrom:
    fieldRef: {fieldPath: metadata.name}
- name: OTEL_RESOURCE_ATTRIBUTES
  value: k8s.namespace.name={{ $.Release.Namespace }},k8s.pod.name=$(POD_NAME)
{{- with .headers }}
{{ include "tailgate.fromSecret" (list "OTEL_EXPORTER_OTLP_HEADERS" .) }}
{{- end }}
{{- end }}
{{- end }}
{{- end -}}

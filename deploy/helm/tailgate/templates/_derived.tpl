{{/* What follows from the values. Lists and maps come back as JSON. */}}

{{/* `services`, each as an object with its name, namespace and pool. */}}
{{- define "tailgate.services" -}}
{{- $services := list -}}
{{- range .Values.services -}}
  {{- $service := deepCopy . -}}
  {{- if kindIs "string" . -}}
    {{- $service = dict "name" (base .) "namespace" (ternary (dir .) "" (contains "/" .)) -}}
  {{- end -}}
  {{- $_ := set $service "namespace" ($service.namespace | default $.Release.Namespace) -}}
  {{- $_ = set $service "pool" ($service.pool | default $service.name) -}}
  {{- $services = append $services $service -}}
{{- end -}}
{{- toJson $services -}}
{{- end -}}

{{/* Those, then `extraPools`, as the gateway's pools that still have their `apiKey`. */}}
{{- define "tailgate.pools" -}}
{{- $pools := list -}}
{{- range include "tailgate.services" . | fromJsonArray -}}
  {{- $pool := omit . "pool" "namespace" "port" "scheme" -}}
  {{- $source := set (pick . "namespace" "port" "scheme") "service" .name -}}
  {{- $_ := set $pool "name" .pool -}}
  {{- $_ = set $pool "discovery" (dict "kubernetes" $source) -}}
  {{- $_ = set $pool "observe" (dig "observe" $.Values.observe .) -}}
  {{- $pools = append $pools $pool -}}
{{- end -}}
{{- concat $pools .Values.extraPools | toJson -}}
{{- end -}}

{{/*
Named after the Secret, not the pool's place in the list: running pods reload new settings with
their old variables, and must not send one pool's key to another.
*/}}
{{- define "tailgate.keyVariable" -}}
POOL_KEY_{{ print .secret "/" .key | sha256sum | trunc 12 | upper }}
{{- end -}}

{{/* Without a cluster, Helm knows API versions but no kinds. */}}
{{- define "tailgate.seesCluster" -}}
{{- if .Capabilities.APIVersions.Has "apps/v1/StatefulSet" }}yes{{ end -}}
{{- end -}}

{{- define "tailgate.monitoring" -}}
{{- if ne .Values.monitoring.kind "auto" -}}
  {{- .Values.monitoring.kind -}}
{{- else if .Capabilities.APIVersions.Has "monitoring.coreos.com/v1/PodMonitor" -}}
  operator
{{- else if .Capabilities.APIVersions.Has "monitoring.googleapis.com/v1/PodMonitoring" -}}
  managed
{{- else -}}
  none
{{- end -}}
{{- end -}}

{{/* `watch`, filled in. `helm upgrade --reuse-values` would miss defaults in values.yaml. */}}
{{- define "tailgate.watch" -}}
{{- $given := .Values.watch | default dict -}}
{{- dict
  "publicUrl" ($given.publicUrl | default "http://localhost:8090")
  "webhook" $given.webhook
  "alone" ($given.alone | default false)
  "otlpToken" ($given.otlpToken | default (dict "secret" (print (include "tailgate.name" .) "-otlp") "key" "token"))
  | toJson
-}}
{{- end -}}

{{/* Where the engines run. */}}
{{- define "tailgate.engineNamespaces" -}}
{{- $namespaces := list -}}
{{- range include "tailgate.services" . | fromJsonArray -}}
  {{- $namespaces = append $namespaces .namespace -}}
{{- end -}}
{{- uniq $namespaces | toJson -}}
{{- end -}}

{{- define "tailgate.runsPostgres" -}}
{{- if not (or .Values.postgres.url .Values.postgres.urlFrom) }}yes{{ end -}}
{{- end -}}

{{/* `postgres`, filled in for the chart's own. `helm upgrade --reuse-values` would miss defaults in values.yaml. */}}
{{- define "tailgate.postgres" -}}
{{- $postgres := deepCopy .Values.postgres -}}
{{- if include "tailgate.runsPostgres" . -}}
  {{- $name := include "tailgate.postgresName" . -}}
  {{- $defaults := dict
    "url" (printf "postgresql://tailgate@%s/tailgate" $name)
    "password" (dict "secret" $name "key" "password")
    "image" "docker.io/library/postgres:15-bookworm"
    "size" "50Gi"
    "resources" (dict "requests" (dict "cpu" "250m" "memory" "1Gi") "limits" (dict "memory" "1Gi"))
  -}}
  {{- range $key, $default := $defaults -}}
    {{- $_ := set $postgres $key (get $postgres $key | default $default) -}}
  {{- end -}}
{{- end -}}
{{- toJson $postgres -}}
{{- end -}}

{{/* gateway, ingress or nothing: the kind of Google's load balancer in front. */}}
{{- define "tailgate.google" -}}
{{- with .Values.loadBalancer -}}
  {{- if and .google (eq .kind "gateway") -}}
    gateway
  {{- else if and .google (eq .kind "ingress") (hasPrefix "gce" .ingress.className) -}}
    ingress
  {{- end -}}
{{- end -}}
{{- end -}}

{{- define "tailgate.preStopSeconds" -}}
{{- $lag := ternary 0 .Values.loadBalancer.lagSeconds (eq .Values.loadBalancer.kind "none") -}}
{{- max .Values.shutdown.preStopSeconds $lag -}}
{{- end -}}

{{- define "tailgate.graceSeconds" -}}
{{- add (include "tailgate.preStopSeconds" .) .Values.shutdown.delaySeconds .Values.shutdown.drainSeconds 15 -}}
{{- end -}}

{{/* A duration of the settings, rounded up. */}}
{{- define "tailgate.seconds" -}}
{{- $units := dict "" 1 "ms" 0.001 "s" 1 "m" 60 "min" 60 "h" 3600 "d" 86400 "w" 604800 -}}
{{- $unit := toString . | regexFind "[a-z]*$" -}}
{{- mulf (toString . | trimSuffix $unit | trim) (get $units $unit) | ceil | int64 -}}
{{- end -}}

{{/* Just beyond the longest `timeouts.response`, so that the gateway ends a call and says why. */}}
{{- define "tailgate.balancerTimeout" -}}
{{- $common := dig "timeouts" "response" "1h" .Values.settings -}}
{{- $longest := 0 -}}
{{- range include "tailgate.pools" . | fromJsonArray -}}
  {{- $longest = max $longest (include "tailgate.seconds" (dig "timeouts" "response" $common .)) -}}
{{- end -}}
{{- add $longest 30 | min 86400 -}}
{{- end -}}

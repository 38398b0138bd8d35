{{- /* What values.schema.json can't say: rules between values. Renders nothing. */}}
{{- if not .Values.services }}
  {{- fail "services: is empty; list your vLLM Services, as in --set 'services={llm-service}'" }}
{{- end }}

{{- $alone := (.Values.watch).alone }}
{{- if $alone }}
  {{- $ofGateways := dict
    "loadBalancer.kind" (ne .Values.loadBalancer.kind "none")
    "autoscaling.enabled" .Values.autoscaling.enabled
    "keys.clients" .Values.keys.clients
    "tracing" (or .Values.tracing.endpoint .Values.tracing.cloudTrace)
  }}
  {{- range $key, $isSet := $ofGateways }}
    {{- if $isSet }}
      {{- fail (print $key ": is for the gateways, and with watch.alone there are none") }}
    {{- end }}
  {{- end }}
{{- else if (.Values.watch).otlpToken }}
  {{- fail "watch.otlpToken: needs watch.alone=true" }}
{{- else if .Values.networkPolicy.otlpFrom }}
  {{- fail "networkPolicy.otlpFrom: needs watch.alone=true" }}
{{- end }}

{{- $guarded := or $alone .Values.keys.clients .Values.settings.allow_unauthenticated }}
{{- $guard := "set keys.clients, or settings.allow_unauthenticated=true" }}
{{- $pools := include "tailgate.pools" . | fromJsonArray }}
{{- $places := dict }}
{{- range $index, $pool := $pools }}
  {{- $extra := sub $index (len $.Values.services) }}
  {{- $place := ternary (printf "services[%d]" $index) (printf "extraPools[%d]" $extra) (lt $extra 0) }}
  {{- with get $places .name }}
    {{- fail (printf "%s: %s is also a pool called %s; give one another name (a Service's `pool`)" $place . $pool.name) }}
  {{- end }}
  {{- $_ := set $places .name $place }}
{{- end }}
{{- range $pool := $pools }}
  {{- $place := get $places .name }}
  {{- if not (or .replicas .discovery) }}
    {{- fail (print $place ".replicas: is empty; list at least one URL, or set discovery") }}
  {{- end }}
  {{- if and .apiKey .api_key_file }}
    {{- fail (print $place ".api_key_file: is set, and so is apiKey; keep one") }}
  {{- else if and (or .apiKey .api_key_file) (not $guarded) }}
    {{- $key := ternary "api_key_file" "apiKey" (empty .apiKey) }}
    {{- fail (print $place "." $key ": anyone who reaches the gateway could use this key; " $guard) }}
  {{- end }}
  {{- with .fallback }}
    {{- $others := without (keys $places) $pool.name | sortAlpha }}
    {{- if not (has .pool $others) }}
      {{- fail (print $place ".fallback.pool: must name another pool: " (join ", " $others | default "there is none")) }}
    {{- end }}
  {{- end }}
  {{- $files := merge (pick . "warmup" "api_key_file") (dict "tls.ca" (.tls).ca "tls.cert" (.tls).cert "tls.key" (.tls).key) }}
  {{- range $key, $path := $files }}
    {{- if and $path (not $.Values.extraVolumeMounts) }}
      {{- fail (print $place "." $key ": names a file; mount it with extraVolumes and extraVolumeMounts") }}
    {{- end }}
  {{- end }}
{{- end }}

{{- with .Values.postgres }}
  {{- if and .url .urlFrom }}
    {{- fail "postgres.url: is set, and so is postgres.urlFrom; keep one" }}
  {{- else if and .url (not (regexMatch "^postgres(ql)?://" .url)) }}
    {{- fail "postgres.url: must start with postgresql://" }}
  {{- else if regexMatch "^[a-z]+://[^:/@]*:.*@|[?&]password=" .url }}
    {{- fail "postgres.url: holds a password; put it in a Secret, named in postgres.password" }}
  {{- end }}
{{- end }}

{{- with .Values.autoscaling }}
  {{- if and .enabled (gt (int .minReplicas) (int .maxReplicas)) }}
    {{- fail "autoscaling.minReplicas: is above autoscaling.maxReplicas" }}
  {{- else if and .enabled (not (dig "requests" "cpu" "" $.Values.resources)) }}
    {{- fail "resources.requests.cpu: is needed for autoscaling" }}
  {{- end }}
{{- end }}

{{- with .Values.tracing }}
  {{- if and .cloudTrace .endpoint }}
    {{- fail "tracing.cloudTrace: is set, and so is tracing.endpoint; keep one" }}
  {{- else if and .cloudTrace (eq .protocol "grpc") }}
    {{- fail "tracing.protocol: must be http/protobuf with tracing.cloudTrace" }}
  {{- else if and .headers (not .endpoint) }}
    {{- fail "tracing.headers: is set without tracing.endpoint" }}
  {{- end }}
{{- end }}

{{- with .Values.loadBalancer }}
  {{- if and .gateway.parentRefs (ne .kind "gateway") }}
    {{- fail "loadBalancer.gateway.parentRefs: needs loadBalancer.kind=gateway" }}
  {{- else if and .hostnames (eq .kind "none") }}
    {{- fail "loadBalancer.hostnames: needs loadBalancer.kind=gateway or ingress" }}
  {{- else if and (eq .kind "ingress") (has .ingress.className (list "gce" "gce-regional-external")) (not $guarded) }}
    {{- fail (print "loadBalancer.ingress.className: " .ingress.className " opens your models to the internet; " $guard) }}
  {{- end }}
{{- end }}

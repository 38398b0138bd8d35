{{- /* Values that don't fit the cluster, if Helm can see one. Renders nothing. */}}
{{- $balancer := .Values.loadBalancer }}
{{- range list
  (list "monitoring.kind" "monitoring.googleapis.com/v1/PodMonitoring" (eq .Values.monitoring.kind "managed"))
  (list "monitoring.kind" "monitoring.coreos.com/v1/PodMonitor" (eq .Values.monitoring.kind "operator"))
  (list "loadBalancer.kind" "gateway.networking.k8s.io/v1/HTTPRoute" (eq $balancer.kind "gateway"))
  (list "loadBalancer.google" "networking.gke.io/v1/GCPBackendPolicy" (eq (include "tailgate.google" .) "gateway"))
  (list "loadBalancer.google" "cloud.google.com/v1/BackendConfig" (eq (include "tailgate.google" .) "ingress"))
}}
  {{- if and (last .) (include "tailgate.seesCluster" $) (not ($.Capabilities.APIVersions.Has (index . 1))) }}
    {{- fail (printf "%s: needs %s, which this cluster doesn't have" (first .) (index . 1)) }}
  {{- end }}
{{- end }}

{{- range $index, $given := include "tailgate.services" . | fromJsonArray }}
  {{- $choices := list }}
  {{- $fits := false }}
  {{- range ((lookup "v1" "Service" .namespace .name).spec).ports }}
    {{- if eq .protocol "TCP" }}
      {{- $choices = append $choices (.name | default .targetPort) }}
      {{- /* Only the pods know the number of a named targetPort. */}}
      {{- $unknown := and (kindIs "string" .targetPort) (int $given.port) }}
      {{- $fits = or $fits $unknown (has (toString $given.port) (list .name (toString .targetPort))) }}
    {{- end }}
  {{- end }}
  {{- if and $choices (not $fits) (or .port (rest $choices)) }}
    {{- fail (printf "services[%d].port: must be a port's name in %s, or its number on the pod: %s" $index .name (join ", " $choices)) }}
  {{- end }}
{{- end }}

{{- $sets := list (dict "name" (include "tailgate.name" .) "size" .Values.records.size "sizeFrom" "records") }}
{{- if include "tailgate.runsPostgres" . }}
  {{- $size := (include "tailgate.postgres" . | fromJson).size }}
  {{- $sets = append $sets (dict "name" (include "tailgate.postgresName" .) "size" $size "sizeFrom" "postgres") }}
{{- end }}
{{- range $set := $sets }}
  {{- with lookup "apps/v1" "StatefulSet" $.Release.Namespace $set.name }}
    {{- $claim := (first (.spec.volumeClaimTemplates | default list)).spec | default dict }}
    {{- $changed := "" }}
    {{- if ne (not (empty $claim)) $.Values.records.persistent }}
      {{- $changed = "records.persistent" }}
    {{- else if $claim }}
      {{- $size := $claim.resources.requests.storage }}
      {{- /* The API server rewrites 1024Gi as 1Ti, so only sizes in one unit are compared. */}}
      {{- $comparable := eq (regexFind "[A-Za-z]+" $size) (regexFind "[A-Za-z]+" $set.size) }}
      {{- if and $comparable (ne $size $set.size) }}
        {{- $changed = print $set.sizeFrom ".size" }}
      {{- else if ne ($claim.storageClassName | default "") $.Values.records.storageClass }}
        {{- $changed = "records.storageClass" }}
      {{- end }}
    {{- end }}
    {{- if $changed }}
      {{- fail (printf "%s: Kubernetes can't change this on a StatefulSet. Run `kubectl --namespace %s delete statefulset %s --cascade=orphan`, which leaves pods and volumes as they are, and upgrade again" $changed $.Release.Namespace $set.name) }}
    {{- end }}
  {{- end }}
{{- end }}

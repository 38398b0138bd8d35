{{- $name := include "tailgate.name" . }}
{{- with .Values.loadBalancer }}
{{- if and (eq .kind "gateway") .gateway.parentRefs }}
# It has no `timeouts`, which GKE refuses.
apiVersion: gateway.networking.k8s.io/v1
kind: HTTPRoute
{{ include "tailgate.metadata" (dict "root" $) }}
spec:
  parentRefs: {{- toYaml .gateway.parentRefs | nindent 4 }}
  {{- with .hostnames }}
  hostnames: {{- toYaml . | nindent 4 }}
  {{- end }}
  rules:
    - backendRefs:
        - {name: {{ $name }}, port: {{ $.Values.service.port }}}
{{- else if eq .kind "ingress" }}
{{- /* GKE takes its own classes from an annotation, and ignores the field. */}}
{{- $gce := hasPrefix "gce" .ingress.className }}
{{- $class := ternary (dict "kubernetes.io/ingress.class" .ingress.className) dict $gce }}
{{- $annotations := merge $class .ingress.annotations }}
{{- /* GKE builds no internal balancer for both HTTP and HTTPS, unless it has a reserved address. */}}
{{- $reserved := hasKey $annotations "kubernetes.io/ingress.regional-static-ip-name" }}
{{- if and (eq .ingress.className "gce-internal") .ingress.tlsSecret (not $reserved) }}
  {{- $annotations = merge $annotations (dict "kubernetes.io/ingress.allow-http" "false") }}
{{- end }}
apiVersion: networking.k8s.io/v1
kind: Ingress
{{ include "tailgate.metadata" (dict "root" $ "annotations" $annotations) }}
spec:
  {{- if not $gce }}
  ingressClassName: {{ quote .ingress.className }}
  {{- end }}
  {{- if .ingress.tlsSecret }}
  tls:
    - {secretName: {{ quote .ingress.tlsSecret }}, hosts: {{ toJson .hostnames }}}
  {{- end }}
  rules:
    {{- range .hostnames | default (list "") }}
    - host: {{ quote . }}
      http:
        paths:
          - path: /
            pathType: Prefix
            backend:
              service: {name: {{ $name }}, port: {name: http}}
    {{- end }}
{{- end }}
{{- end }}

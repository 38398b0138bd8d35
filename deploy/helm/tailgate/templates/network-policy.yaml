{{- with .Values.networkPolicy }}
{{- if .enabled }}
apiVersion: networking.k8s.io/v1
kind: NetworkPolicy
{{ include "tailgate.metadata" (dict "root" $) }}
spec:
  podSelector:
    matchLabels: {{- include "tailgate.releaseLabels" $ | nindent 6 }}
  policyTypes: [Ingress]
  ingress:
    {{- if ($.Values.watch).alone }}
    - ports: [{port: 4317}, {port: 4318}]
      {{- with .otlpFrom }}
      from: {{- toYaml . | nindent 8 }}
      {{- else }}
      from:
        - namespaceSelector:
            matchExpressions:
              - {key: kubernetes.io/metadata.name, operator: In, values: {{ include "tailgate.engineNamespaces" $ }}}
      {{- end }}
    {{- else }}
    - ports: [{port: 8080}]
      {{- with .dataFrom }}
      from:
        {{- toYaml . | nindent 8 }}
        {{- if include "tailgate.google" $ }}
        # Google's health checks, and its global load balancers.
        - ipBlock: {cidr: 35.191.0.0/16}
        - ipBlock: {cidr: 130.211.0.0/22}
        {{- end }}
      {{- end }}
    {{- end }}
    {{- with .adminFrom }}
    - ports: [{port: 9464}]
      from: {{- toYaml . | nindent 8 }}
    {{- end }}
    {{- if include "tailgate.runsPostgres" $ }}
    - ports: [{port: 5432}]
      from:
        - podSelector:
            matchLabels: {{- include "tailgate.releaseLabels" $ | nindent 14 }}
    {{- end }}
    {{- with .uiFrom }}
    - ports: [{port: 8090}]
      from: {{- toYaml . | nindent 8 }}
    {{- end }}
{{- end }}
{{- end }}

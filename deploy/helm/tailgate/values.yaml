# docs/gke.md explains these. Only `services` is required.

# The vLLM Services, one pool each: NAME, NAMESPACE/NAME, or an object.
#   - name: llm-service
#     namespace: models   # the release's by default
#     port: 8000          # the pod's number or the port's name; needed if there are several
#     pool: qwen          # the Service's name by default
#     apiKey: {secret: vllm, key: api-key}
#     models: [Qwen/*]    # and any other key of a pool in docs/settings.md
services: []

# More pools, such as providers, written as in docs/settings.md with `apiKey` for `api_key_env`.
extraPools: []

# Act like a Service: pick at random, and never queue, retry, eject or cut. A Service may override it.
observe: false

# As in docs/settings.md: timeouts, limits, prices, slos, templates, access_log, allow_unauthenticated.
settings: {}

# No image is published, so build and push your own. The default can only be one loaded onto the node.
image:
  repository: localhost/tailgate
  tag: ""  # the chart's appVersion
  digest: ""
  pullPolicy: IfNotPresent
  pullSecrets: []

replicas: 2
autoscaling:
  enabled: false
  minReplicas: 2
  maxReplicas: 8
  cpuPercent: 50  # of the gateway's request; a gateway can use about one core

# No CPU limit, since throttling would pause every stream.
resources:
  requests: {cpu: 1, memory: 1Gi}
  limits: {memory: 1Gi}

# The pod in which `watch`, its UI and your commands run, away from the requests' path.
analysis:
  resources:
    requests: {cpu: 500m, memory: 1Gi}
    limits: {cpu: 1, memory: 2Gi}

watch:
  publicUrl: ""  # where people reach the UI, for links. Empty: http://localhost:8090, by port-forward
  webhook: {}    # {secret: NAME, key: KEY}, which holds a URL, such as that of a Slack webhook
  alone: false   # true: no gateways. vLLM sends its spans to `watch`, which scrapes `services`
  otlpToken: {}  # what senders of spans must present; generated once if not given

ui:
  mode: deployment  # with a Service. container: for port-forward only. none: no UI
  since: 2h         # the period of the first page

# In this order. The grace period is their sum and 15 s to flush records and spans.
shutdown:
  preStopSeconds: 5  # Services stop sending new connections. With a load balancer, its lagSeconds
  delaySeconds: 5    # clients are told to give up their open connections
  drainSeconds: 300  # open streams finish

records:
  # retention: 30d  # if not given, the store keeps the one that it has, which is 7d at first
  persistent: true  # false: emptyDirs, which go with their pods, PostgreSQL's too
  size: 20Gi        # of each gateway's volume, from which it forwards its records
  storageClass: ""

# The one store of all gateways. The chart runs a PostgreSQL, unless `url` or `urlFrom` names yours.
postgres:
  url: ""       # postgresql://tailgate@db/tailgate, without a password
  urlFrom: {}   # {secret: NAME, key: KEY}, as are all references to Secrets
  password: {}  # for the chart's own, generated once if not given
  # The chart's own also takes these, shown with their defaults:
  # image: docker.io/library/postgres:15-bookworm
  # size: 50Gi
  # resources:
  #   requests: {cpu: 250m, memory: 1Gi}
  #   limits: {memory: 1Gi}

keys:
  fingerprint: {}  # generated once if not given
  adminToken: {}   # the same. It guards /requests, /status and the UI
  clients: {}      # the keys that clients must present; none by default

rbac:
  create: true
  readPods: true    # gives replicas the labels `revision` and `gpu`
  readNodes: false  # gives `gpu` where pods don't name it, through a ClusterRole
serviceAccount:
  annotations: {}

service:
  port: 80
  annotations: {}

networkPolicy:
  enabled: true
  dataFrom: []  # NetworkPolicy peers. Empty: anyone
  adminFrom:    # Empty: nobody. Probes and port-forward work regardless
    - namespaceSelector:
        matchExpressions:
          - key: kubernetes.io/metadata.name
            operator: In
            values: [gmp-system, gke-gmp-system, monitoring]
  uiFrom: []    # Empty: nobody
  otlpFrom: []  # with watch.alone. Empty: the namespaces of `services`

monitoring:
  kind: auto  # managed, operator or none. auto: the Operator if the cluster has it, else managed
  interval: 30s
  rules: true
  labels: {}  # such as the `release` that your Prometheus selects

dashboards:
  enabled: true
  namespace: ""  # one that Grafana's sidecar watches; the release's by default
  labels: {grafana_dashboard: "1"}
  annotations: {}

tracing:
  endpoint: ""       # OTLP: a collector, or Langfuse's /api/public/otel
  cloudTrace: false  # in place of `endpoint`: the collector of Managed OpenTelemetry for GKE
  protocol: http/protobuf
  headers: {}        # a Secret's key that holds OTEL_EXPORTER_OTLP_HEADERS
  sampleRatio: 1

loadBalancer:
  kind: none    # gateway or ingress
  google: true  # set the timeout, draining and health check of Google's load balancer
  lagSeconds: 60  # how long it may go on sending to a deleted pod
  hostnames: []
  gateway:
    parentRefs: []  # [{name: my-gateway}]. Empty: you write the HTTPRoute
  ingress:
    className: gce-internal
    tlsSecret: ""
    annotations: {}

podAnnotations: {}
podLabels: {}
nodeSelector: {}
tolerations: []
affinity: {}
priorityClassName: ""
extraEnv: []
extraVolumes: []  # for a pool's `tls` and `warmup` files, or PostgreSQL's CA
extraVolumeMounts: []

# The gateway before three simulated replicas, with an hour of traffic, `watch`, Prometheus and Grafana.
#   docker compose --file deploy/compose/compose.yaml up --build
#   docker compose --file deploy/compose/compose.yaml exec watch tailgate report
# The incidents are at http://127.0.0.1:8090, Grafana on 3000, Prometheus on 9090 and the gateway on 8080.
name: tailgate

x-tailgate: &tailgate
  image: localhost/tailgate:compose
  pull_policy: never
  read_only: true
  cap_drop: [ALL]

services:
  # The simulator listens on loopback only, so the gateway and the traffic join its network.
  fleet:
    <<: *tailgate
    build: ../..
    command: [simulate, --replicas, "3", --fault, "slow:replica=1,at=5m,for=20m,factor=3"]
    ports: ["127.0.0.1:8080:8080"]

  gateway:
    <<: *tailgate
    network_mode: service:fleet
    command: [serve]
    environment:
      TAILGATE_CONFIG: /etc/tailgate/tailgate.yaml
    stop_grace_period: 20s
    volumes:
      - ./tailgate.yaml:/etc/tailgate/tailgate.yaml:ro
      - records:/var/lib/tailgate

  watch:
    <<: *tailgate
    depends_on: [gateway]
    command:
      - watch
      - --listen=0.0.0.0:8090
      - --allow-unauthenticated  # Like Grafana's, its port is published on loopback only.
      - --public-url=http://127.0.0.1:8090
      - --metrics-listen=0.0.0.0:9465
    environment:
      TAILGATE_CONFIG: /etc/tailgate/tailgate.yaml
    ports: ["127.0.0.1:8090:8090"]
    volumes:
      - ./tailgate.yaml:/etc/tailgate/tailgate.yaml:ro
      - records:/var/lib/tailgate

  traffic:
    <<: *tailgate
    network_mode: service:fleet
    depends_on: [gateway]
    init: true
    entrypoint: [python3, /opt/traffic.py]
    command: [--seconds, "3600"]
    volumes:
      - ./traffic.py:/opt/traffic.py:ro

  prometheus:
    image: prom/prometheus:v3.5.0
    command:
      - --config.file=/etc/prometheus/prometheus.yaml
      - --storage.tsdb.path=/prometheus
      - --enable-feature=exemplar-storage
    ports: ["127.0.0.1:9090:9090"]
    volumes:
      - ./prometheus.yaml:/etc/prometheus/prometheus.yaml:ro
      - ../helm/tailgate/files/alerts.yaml:/etc/prometheus/alerts.yaml:ro

  grafana:
    image: grafana/grafana:12.2.0
    environment:
      GF_AUTH_ANONYMOUS_ENABLED: "true"
      GF_ANALYTICS_REPORTING_ENABLED: "false"
      GF_ANALYTICS_CHECK_FOR_UPDATES: "false"
      GF_DASHBOARDS_DEFAULT_HOME_DASHBOARD_PATH: /etc/grafana/dashboards/workload-or-system.json
    ports: ["127.0.0.1:3000:3000"]
    volumes:
      - ./grafana-datasource.yaml:/etc/grafana/provisioning/datasources/tailgate.yaml:ro
      - ./grafana-dashboards.yaml:/etc/grafana/provisioning/dashboards/tailgate.yaml:ro
      - ../../grafana:/etc/grafana/dashboards:ro

volumes:
  records:

global:
  scrape_interval: 15s
  evaluation_interval: 15s
rule_files: [alerts.yaml]
scrape_configs:
  - job_name: tailgate
    static_configs:
      - targets: ["fleet:9464", "watch:9465"]  # The gateway has the fleet's address.

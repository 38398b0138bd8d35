# Written by `python -m monitoring`. Edit monitoring/ instead.
groups:
- name: tailgate-incidents
  interval: 15s
  rules:
  - alert: TailgateIncident
    expr: |-
      max by (project_id, location, cluster, namespace, incident, cause, model, replica, app) (timestamp(tailgate_incident_info) or max_over_time(timestamp(tailgate_incident_info)[15m:15s])) + 45
      > on (project_id, location, cluster, namespace) group_left ()
      max by (project_id, location, cluster, namespace) (max_over_time(tailgate_watch_last_success_timestamp_seconds[1h]))
    labels:
      severity: page
    annotations:
      summary: '{{ $labels.cause }} since {{ with printf "last_over_time(tailgate_incident_info{incident=%q,cause=%q}[1h])" $labels.incident $labels.cause | query }}{{ . | first | label "since" }}{{ else }}{{ end }}: {{ with printf "last_over_time(tailgate_incident_info{incident=%q,cause=%q}[1h])" $labels.incident $labels.cause | query }}{{ . | first | label "summary" }}{{ else }}{{ end }}.'
      description: '{{ with printf "last_over_time(tailgate_incident_info{incident=%q,cause=%q}[1h])" $labels.incident $labels.cause | query }}{{ . | first | label "fix" }}{{ else }}{{ end }} {{ with printf "last_over_time(tailgate_incident_info{incident=%q,cause=%q}[1h])" $labels.incident $labels.cause | query }}{{ . | first | label "gain" }}{{ else }}{{ end }} {{ with printf "last_over_time(tailgate_incident_info{incident=%q,cause=%q}[1h])" $labels.incident $labels.cause | query }}{{ . | first | label "link" }}{{ else }}{{ end }}'
      command: tailgate report --since 1h
      runbook: docs/alerts.md#tailgateincident
      fix: '{{ with printf "last_over_time(tailgate_incident_info{incident=%q,cause=%q}[1h])" $labels.incident $labels.cause | query }}{{ . | first | label "fix" }}{{ else }}{{ end }}'
      gain: '{{ with printf "last_over_time(tailgate_incident_info{incident=%q,cause=%q}[1h])" $labels.incident $labels.cause | query }}{{ . | first | label "gain" }}{{ else }}{{ end }}'
      link: '{{ with printf "last_over_time(tailgate_incident_info{incident=%q,cause=%q}[1h])" $labels.incident $labels.cause | query }}{{ . | first | label "link" }}{{ else }}{{ end }}'
- name: tailgate-fleet
  interval: 1m
  rules:
  - alert: TailgateWatchStopped
    expr: |-
      time() - max by (project_id, location, cluster, namespace) (max_over_time(tailgate_watch_last_success_timestamp_seconds[1h])) > 2 * 60
      or absent_over_time(tailgate_watch_last_success_timestamp_seconds[1h])
    for: 10m
    labels:
      severity: page
    annotations:
      summary: tailgate watch has stopped looking, so no incident will be reported.
      description: '`watch` hasn''t read the records for 2 minutes, or it isn''t scraped.'
      command: tailgate find --around now --window 10m
      runbook: docs/alerts.md#tailgatewatchstopped
  - alert: TailgateReplicaFrozen
    expr: |-
      sum by (project_id, location, cluster, namespace, pool, replica) (last_over_time(tailgate_stalled_streams[2m])) > 0
      and max by (project_id, location, cluster, namespace, pool, replica) (increase(tailgate_engine_generated_tokens_total[2m])) == 0
    for: 2m
    labels:
      severity: page
    annotations:
      summary: Replica {{ $labels.replica }} of pool {{ $labels.pool }} gives no tokens while {{ $value | printf "%.0f" }} streams wait.
      description: Streams are silent, and the engine makes no tokens. `watch` sees such requests only once they end.
      command: tailgate find --around now --window 10m --replica '{{ reReplaceAll `'` `'\''` $labels.replica }}'
      runbook: docs/alerts.md#tailgatereplicafrozen
  - alert: TailgateNoHealthyReplica
    expr: |-
      count by (project_id, location, cluster, namespace, pool) (
        last_over_time(tailgate_queued_requests[2m])
        unless on (project_id, location, cluster, namespace, pool, instance) last_over_time(tailgate_replica_healthy[2m]) == 1)
    for: 3m
    labels:
      severity: page
    annotations:
      summary: Pool {{ $labels.pool }} has no healthy replica, as seen by {{ $value | printf "%.0f" }} of the gateways.
      description: A gateway has no healthy replica in a pool.
      command: tailgate check
      runbook: docs/alerts.md#tailgatenohealthyreplica
  - alert: TailgateTelemetryDropped
    expr: sum by (project_id, location, cluster, namespace, kind) (increase(tailgate_dropped_total[15m])) > 0
    for: 5m
    labels:
      severity: ticket
    annotations:
      summary: The {{ $labels.kind }} of {{ $value | printf "%.0f" }} requests were dropped in 15 minutes.
      description: A gateway lost records, spans or log lines. Requests are served as usual.
      command: tailgate check
      runbook: docs/alerts.md#tailgatetelemetrydropped
  - alert: TailgateSpansMissing
    expr: max by (project_id, location, cluster, namespace) (last_over_time(tailgate_otlp_engines_missing_spans[2m])) > 0
    for: 10m
    labels:
      severity: ticket
    annotations:
      summary: tailgate watch gets few or no spans from {{ $value | printf "%.0f" }} of the engines.
      description: '`watch` gets spans for under half of an engine''s requests.'
      command: tailgate find --around now --window 10m
      runbook: docs/alerts.md#tailgatespansmissing
  - alert: TailgateSpoolBacklog
    expr: max by (project_id, location, cluster, namespace, instance) (min_over_time(tailgate_spool_backlog_records[5m])) > 1000
    for: 10m
    labels:
      severity: ticket
    annotations:
      summary: '{{ $value | printf "%.0f" }} records of gateway {{ $labels.instance }} wait for PostgreSQL.'
      description: Over 1,000 of a gateway's records wait for PostgreSQL.
      command: tailgate check
      runbook: docs/alerts.md#tailgatespoolbacklog
  - alert: TailgateUpkeepFailed
    expr: sum by (project_id, location, cluster, namespace, pool, kind) (increase(tailgate_fleet_events_total{kind=~"discovery_failed|settings_rejected|warmup_failed"}[30m])) > 0
    for: 5m
    labels:
      severity: ticket
    annotations:
      summary: A gateway reported {{ $labels.kind }}{{ if ne $labels.pool "none" }} for pool {{ $labels.pool }}{{ end }}.
      description: Discovery or a warm-up failed, or new settings were rejected. The gateway goes on with what it had.
      command: tailgate check
      runbook: docs/alerts.md#tailgateupkeepfailed
  - alert: TailgateMetricsAbsent
    expr: absent(tailgate_dropped_total) and absent(tailgate_otlp_spans_total)
    for: 10m
    labels:
      severity: ticket
    annotations:
      summary: No gateway's metrics arrive.
      description: Prometheus scrapes neither a gateway nor a `watch` that takes spans.
      command: tailgate check
      runbook: docs/alerts.md#tailgatemetricsabsent
- name: tailgate-cache
  interval: 1m
  rules:
  - record: tailgate:cache_requests:increase15m
    expr: |-
      sum by (project_id, location, cluster, namespace, pool, template) (increase(tailgate_template_requests_total[15m]))
      or sum by (project_id, location, cluster, namespace, pool) (increase(tailgate_template_requests_total[15m]))
  - record: tailgate:cache_input_tokens:increase15m
    expr: |-
      sum by (project_id, location, cluster, namespace, pool, template) (increase(tailgate_template_input_tokens_total[15m]))
      or (sum by (project_id, location, cluster, namespace, pool) (increase(tailgate_template_input_tokens_total[15m])) and sum by (project_id, location, cluster, namespace, pool) (increase(tailgate_template_input_tokens_total[15m])) > 0)
      or sum by (project_id, location, cluster, namespace, pool) (max by (project_id, location, cluster, namespace, pool, replica) (increase(tailgate_engine_prefix_cache_queries_total[15m])))
  - record: tailgate:cache_cached_tokens:increase15m
    expr: |-
      sum by (project_id, location, cluster, namespace, pool, template) (increase(tailgate_template_cached_tokens_total[15m]))
      or (sum by (project_id, location, cluster, namespace, pool) (increase(tailgate_template_cached_tokens_total[15m])) and sum by (project_id, location, cluster, namespace, pool) (increase(tailgate_template_input_tokens_total[15m])) > 0)
      or sum by (project_id, location, cluster, namespace, pool) (max by (project_id, location, cluster, namespace, pool, replica) (increase(tailgate_engine_prefix_cache_hits_total[15m])))
  - record: tailgate:cache_hit_ratio:15m_expected
    expr: |-
      sum by (project_id, location, cluster, namespace, pool, template) (increase(tailgate_template_warm_bytes_total[15m]))
      / (sum by (project_id, location, cluster, namespace, pool, template) (increase(tailgate_template_prompt_bytes_total[15m])) > 0)
  - record: tailgate:cache_hit_ratio:15m
    expr: |-
      tailgate:cache_cached_tokens:increase15m / (tailgate:cache_input_tokens:increase15m > 0)
      or tailgate:cache_hit_ratio:15m_expected
  - record: tailgate:cache_hit_ratio:15m_when_busy
    expr: tailgate:cache_hit_ratio:15m and tailgate:cache_requests:increase15m >= 30
  - record: tailgate:cache_hit_ratio:usual
    expr: |-
      min without (baseline) (
        label_replace(quantile_over_time(0.75, tailgate:cache_hit_ratio:15m_when_busy[1d] offset 1h), "baseline", "past_day", "", "")
        or label_replace(quantile_over_time(0.25, tailgate:cache_hit_ratio:15m[2h] offset 23h), "baseline", "yesterday", "", "")
        or label_replace(quantile_over_time(0.25, tailgate:cache_hit_ratio:15m[2h] offset 167h), "baseline", "last_week", "", "")
      )
      and count_over_time(tailgate:cache_hit_ratio:15m_when_busy[1d] offset 1h)
  - record: tailgate:cache_hit_ratio:dropped
    expr: |-
      tailgate:cache_hit_ratio:15m_when_busy < 0.7 * (tailgate:cache_hit_ratio:usual >= 0.2)
      and (count_over_time(tailgate:cache_hit_ratio:15m[1h] offset 25h)
        or tailgate:cache_requests:increase15m >= 0.5 * avg_over_time(tailgate:cache_requests:increase15m[1d] offset 1h))
  - record: tailgate:cache_misses_per_request:15m
    expr: |-
      (sum by (project_id, location, cluster, namespace, pool, template, reason) (increase(tailgate_template_cache_misses_total[15m]))
      or sum by (project_id, location, cluster, namespace, pool, reason) (increase(tailgate_template_cache_misses_total[15m])))
      / ignoring (reason) group_left () (tailgate:cache_requests:increase15m > 0)
  - record: tailgate:cache_misses_per_request:top_growth
    expr: |-
      topk by (project_id, location, cluster, namespace, pool, template) (1,
        (tailgate:cache_misses_per_request:15m > 0) - (avg_over_time(tailgate:cache_misses_per_request:15m[1d] offset 1h) or 0 * tailgate:cache_misses_per_request:15m))
  - alert: TailgateTemplateCacheDrop
    expr: last_over_time(tailgate:cache_hit_ratio:dropped{template!~"|other"}[2m])
    for: 15m
    labels:
      severity: ticket
    annotations:
      summary: 'The cache hit rate of template {{ $labels.template }} in pool {{ $labels.pool }} fell to {{ $value | humanizePercentage }}. Top miss reason: {{ with printf "tailgate:cache_misses_per_request:top_growth{project_id=%q,location=%q,cluster=%q,namespace=%q,pool=%q,template=%q}" $labels.project_id $labels.location $labels.cluster $labels.namespace $labels.pool $labels.template | query }}{{ . | first | label "reason" }}{{ else }}not reported{{ end }}.'
      description: A template's cache hit rate is under 70% of its usual one.
      command: tailgate report --since 3h --template '{{ reReplaceAll `'` `'\''` $labels.template }}'
      runbook: docs/alerts.md#tailgatetemplatecachedrop
      usual: '{{ with printf "tailgate:cache_hit_ratio:usual{project_id=%q,location=%q,cluster=%q,namespace=%q,pool=%q,template=%q}" $labels.project_id $labels.location $labels.cluster $labels.namespace $labels.pool $labels.template | query }}{{ . | first | value | humanizePercentage }}{{ else }}unknown{{ end }}'
      reason: '{{ with printf "tailgate:cache_misses_per_request:top_growth{project_id=%q,location=%q,cluster=%q,namespace=%q,pool=%q,template=%q}" $labels.project_id $labels.location $labels.cluster $labels.namespace $labels.pool $labels.template | query }}{{ . | first | label "reason" }}{{ else }}not reported{{ end }}'
  - alert: TailgatePoolCacheDrop
    expr: last_over_time(tailgate:cache_hit_ratio:dropped{template=""}[2m])
    for: 15m
    labels:
      severity: ticket
    annotations:
      summary: 'The cache hit rate of pool {{ $labels.pool }} fell to {{ $value | humanizePercentage }}. Top miss reason: {{ with printf "tailgate:cache_misses_per_request:top_growth{project_id=%q,location=%q,cluster=%q,namespace=%q,pool=%q,template=%q}" $labels.project_id $labels.location $labels.cluster $labels.namespace $labels.pool $labels.template | query }}{{ . | first | label "reason" }}{{ else }}not reported{{ end }}.'
      description: A pool's cache hit rate is under 70% of its usual one.
      command: tailgate report --since 3h
      runbook: docs/alerts.md#tailgatepoolcachedrop
      usual: '{{ with printf "tailgate:cache_hit_ratio:usual{project_id=%q,location=%q,cluster=%q,namespace=%q,pool=%q,template=%q}" $labels.project_id $labels.location $labels.cluster $labels.namespace $labels.pool $labels.template | query }}{{ . | first | value | humanizePercentage }}{{ else }}unknown{{ end }}'
      reason: '{{ with printf "tailgate:cache_misses_per_request:top_growth{project_id=%q,location=%q,cluster=%q,namespace=%q,pool=%q,template=%q}" $labels.project_id $labels.location $labels.cluster $labels.namespace $labels.pool $labels.template | query }}{{ . | first | label "reason" }}{{ else }}not reported{{ end }}'
- name: tailgate-slo
  interval: 1m
  rules:
  - record: tailgate:slo_burn_rate:5m
    expr: |-
      sum by (project_id, location, cluster, namespace, class) (increase(tailgate_slo_missed_total[5m]))
      / (sum by (project_id, location, cluster, namespace, class) (increase(tailgate_slo_requests_total[5m])) > 0)
      / (1 - max by (project_id, location, cluster, namespace, class) (tailgate_slo_target_ratio))
  - record: tailgate:slo_burn_rate:30m
    expr: |-
      sum by (project_id, location, cluster, namespace, class) (increase(tailgate_slo_missed_total[30m]))
      / (sum by (project_id, location, cluster, namespace, class) (increase(tailgate_slo_requests_total[30m])) > 0)
      / (1 - max by (project_id, location, cluster, namespace, class) (tailgate_slo_target_ratio))
  - record: tailgate:slo_burn_rate:1h
    expr: |-
      sum by (project_id, location, cluster, namespace, class) (increase(tailgate_slo_missed_total[1h]))
      / (sum by (project_id, location, cluster, namespace, class) (increase(tailgate_slo_requests_total[1h])) > 0)
      / (1 - max by (project_id, location, cluster, namespace, class) (tailgate_slo_target_ratio))
  - record: tailgate:slo_burn_rate:2h
    expr: |-
      sum by (project_id, location, cluster, namespace, class) (increase(tailgate_slo_missed_total[2h]))
      / (sum by (project_id, location, cluster, namespace, class) (increase(tailgate_slo_requests_total[2h])) > 0)
      / (1 - max by (project_id, location, cluster, namespace, class) (tailgate_slo_target_ratio))
  - record: tailgate:slo_burn_rate:6h
    expr: |-
      sum by (project_id, location, cluster, namespace, class) (increase(tailgate_slo_missed_total[6h]))
      / (sum by (project_id, location, cluster, namespace, class) (increase(tailgate_slo_requests_total[6h])) > 0)
      / (1 - max by (project_id, location, cluster, namespace, class) (tailgate_slo_target_ratio))
  - record: tailgate:slo_burn_rate:1d
    expr: |-
      sum by (project_id, location, cluster, namespace, class) (increase(tailgate_slo_missed_total[1d]))
      / (sum by (project_id, location, cluster, namespace, class) (increase(tailgate_slo_requests_total[1d])) > 0)
      / (1 - max by (project_id, location, cluster, namespace, class) (tailgate_slo_target_ratio))
  - record: tailgate:slo_burn_rate:3d
    expr: |-
      sum by (project_id, location, cluster, namespace, class) (increase(tailgate_slo_missed_total[3d]))
      / (sum by (project_id, location, cluster, namespace, class) (increase(tailgate_slo_requests_total[3d])) > 0)
      / (1 - max by (project_id, location, cluster, namespace, class) (tailgate_slo_target_ratio))
  - alert: TailgateSLOFastBurn
    expr: |-
      (tailgate:slo_burn_rate:1h > 14.4 and tailgate:slo_burn_rate:5m > 14.4
        and sum by (project_id, location, cluster, namespace, class) (increase(tailgate_slo_missed_total[1h])) >= 10)
      or (tailgate:slo_burn_rate:6h > 6 and tailgate:slo_burn_rate:30m > 6
        and sum by (project_id, location, cluster, namespace, class) (increase(tailgate_slo_missed_total[6h])) >= 10)
    for: 2m
    labels:
      severity: page
    annotations:
      summary: Class {{ $labels.class }} spends its error budget {{ $value | printf "%.1f" }} times too fast.
      description: A class in `slos` spends its error budget faster than 14.4x over 1h, or 6x over 6h.
      command: tailgate report --since 1h
      runbook: docs/alerts.md#tailgateslofastburn
  - alert: TailgateSLOSlowBurn
    expr: |-
      (tailgate:slo_burn_rate:1d > 3 and tailgate:slo_burn_rate:2h > 3
        and sum by (project_id, location, cluster, namespace, class) (increase(tailgate_slo_missed_total[1d])) >= 10)
      or (tailgate:slo_burn_rate:3d > 1 and tailgate:slo_burn_rate:6h > 1
        and sum by (project_id, location, cluster, namespace, class) (increase(tailgate_slo_missed_total[3d])) >= 10)
    for: 1h
    labels:
      severity: ticket
    annotations:
      summary: Class {{ $labels.class }} spends its error budget {{ $value | printf "%.1f" }} times too fast.
      description: A class in `slos` spends its error budget faster than 3x over 1d, or 1x over 3d.
      command: tailgate report --since 1d
      runbook: docs/alerts.md#tailgatesloslowburn

# Written by `python -m monitoring`. Edit monitoring/alerts/ instead.
groups:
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
  - record: tailgate:latency_seconds:p95_15m
    expr: |-
      label_replace(histogram_quantile(0.95, sum by (project_id, location, cluster, namespace, pool, le) (rate(gen_ai_server_time_to_first_token_seconds_bucket[15m]))) >= 0, "measure", "ttft", "", "")
      or on (project_id, location, cluster, namespace, pool) label_replace(histogram_quantile(0.95, sum by (project_id, location, cluster, namespace, pool, le) (rate(gen_ai_server_request_duration_seconds_bucket[15m]))) >= 0, "measure", "total", "", "")
  - alert: TailgateTemplateCacheDrop
    expr: last_over_time(tailgate:cache_hit_ratio:dropped{template!~"|other"}[2m])
    for: 15m
    labels:
      severity: ticket
    annotations:
      summary: 'The cache hit rate of template {{ $labels.template }} in pool {{ $labels.pool }} fell to {{ $value | humanizePercentage }}. Top miss reason: {{ with printf "tailgate:cache_misses_per_request:top_growth{project_id=%q,location=%q,cluster=%q,namespace=%q,pool=%q,template=%q}" $labels.project_id $labels.location $labels.cluster $labels.namespace $labels.pool $labels.template | query }}{{ . | first | label "reason" }}{{ else }}not reported{{ end }}.'
      description: A template's hit rate over 15 minutes is under 70% of its usual one.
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
      description: A pool's hit rate over 15 minutes is under 70% of its usual one.
      command: tailgate report --since 3h
      runbook: docs/alerts.md#tailgatepoolcachedrop
      usual: '{{ with printf "tailgate:cache_hit_ratio:usual{project_id=%q,location=%q,cluster=%q,namespace=%q,pool=%q,template=%q}" $labels.project_id $labels.location $labels.cluster $labels.namespace $labels.pool $labels.template | query }}{{ . | first | value | humanizePercentage }}{{ else }}unknown{{ end }}'
      reason: '{{ with printf "tailgate:cache_misses_per_request:top_growth{project_id=%q,location=%q,cluster=%q,namespace=%q,pool=%q,template=%q}" $labels.project_id $labels.location $labels.cluster $labels.namespace $labels.pool $labels.template | query }}{{ . | first | label "reason" }}{{ else }}not reported{{ end }}'
  - alert: TailgateCacheDropSlowsRequests
    expr: |-
      (last_over_time(tailgate:cache_hit_ratio:dropped{template!~"|other"}[2m]) or on (project_id, location, cluster, namespace, pool) last_over_time(tailgate:cache_hit_ratio:dropped{template=""}[2m]))
      and on (project_id, location, cluster, namespace, pool) (tailgate:latency_seconds:p95_15m > 1.5 * max without (baseline) (
        label_replace(quantile_over_time(0.5, tailgate:latency_seconds:p95_15m[1d] offset 1h), "baseline", "past_day", "", "")
        or label_replace(quantile_over_time(0.75, tailgate:latency_seconds:p95_15m[2h] offset 23h), "baseline", "yesterday", "", "")
        or label_replace(quantile_over_time(0.75, tailgate:latency_seconds:p95_15m[2h] offset 167h), "baseline", "last_week", "", "")
      ) + 0.1)
    for: 15m
    labels:
      severity: page
    annotations:
      summary: 'Pool {{ $labels.pool }} is slow, and the cache hit rate{{ with $labels.template }} of template {{ . }}{{ end }} fell to {{ $value | humanizePercentage }}. Top miss reason: {{ with printf "tailgate:cache_misses_per_request:top_growth{project_id=%q,location=%q,cluster=%q,namespace=%q,pool=%q,template=%q}" $labels.project_id $labels.location $labels.cluster $labels.namespace $labels.pool $labels.template | query }}{{ . | first | label "reason" }}{{ else }}not reported{{ end }}.'
      description: A hit rate has dropped, and the pool's P95 TTFT is over 1.5 times its usual one plus 100 ms. Total time stands in where nothing is streamed.
      command: tailgate report --since 3h
      runbook: docs/alerts.md#tailgatecachedropslowsrequests
      usual: '{{ with printf "tailgate:cache_hit_ratio:usual{project_id=%q,location=%q,cluster=%q,namespace=%q,pool=%q,template=%q}" $labels.project_id $labels.location $labels.cluster $labels.namespace $labels.pool $labels.template | query }}{{ . | first | value | humanizePercentage }}{{ else }}unknown{{ end }}'
      reason: '{{ with printf "tailgate:cache_misses_per_request:top_growth{project_id=%q,location=%q,cluster=%q,namespace=%q,pool=%q,template=%q}" $labels.project_id $labels.location $labels.cluster $labels.namespace $labels.pool $labels.template | query }}{{ . | first | label "reason" }}{{ else }}not reported{{ end }}'
- name: tailgate-fleet
  interval: 1m
  rules:
  - record: tailgate:event_loop_lag_seconds:rate5m
    expr: sum by (project_id, location, cluster, namespace, instance) (rate(tailgate_event_loop_lag_seconds_sum[5m]))
  - alert: TailgateGatewayOverloaded
    expr: tailgate:event_loop_lag_seconds:rate5m > 0.4
    for: 5m
    labels:
      severity: page
    annotations:
      summary: 'Gateway {{ $labels.instance }} is overloaded: it is behind {{ $value | humanizePercentage }} of the time.'
      description: A gateway's event loop is behind for over 40% of the time. Tokens wait for it, and replicas look slower than they are.
      command: tailgate report --since 1h
      runbook: docs/alerts.md#tailgategatewayoverloaded
  - alert: TailgateGatewayQueueing
    expr: |-
      histogram_quantile(0.9, sum by (project_id, location, cluster, namespace, pool, le) (rate(tailgate_admission_wait_seconds_bucket[5m]))) > 1
      and sum by (project_id, location, cluster, namespace, pool) (increase(tailgate_admission_wait_seconds_count[5m])) >= 10
      or sum by (project_id, location, cluster, namespace, pool) (min_over_time(tailgate_queued_requests[5m])) > 0
    for: 10m
    labels:
      severity: ticket
    annotations:
      summary: Requests for pool {{ $labels.pool }} queue in the gateway.
      description: A tenth of a pool's requests wait over 1 s for admission, or a gateway's queue wasn't empty at any scrape for 5 minutes.
      command: tailgate report --since 1h
      runbook: docs/alerts.md#tailgategatewayqueueing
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
      description: A gateway has no replica in a pool, or none that is healthy.
      command: tailgate check
      runbook: docs/alerts.md#tailgatenohealthyreplica
  - alert: TailgateTelemetryDropped
    expr: sum by (project_id, location, cluster, namespace, kind) (increase(tailgate_dropped_total[15m])) > 0
    for: 5m
    labels:
      severity: ticket
    annotations:
      summary: The {{ $labels.kind }} of {{ $value | printf "%.0f" }} requests were dropped in 15 minutes.
      description: Records, spans or log lines were lost. Requests are served as usual.
      command: tailgate check
      runbook: docs/alerts.md#tailgatetelemetrydropped
  - alert: TailgateSpoolBacklog
    expr: max by (project_id, location, cluster, namespace, instance) (min_over_time(tailgate_spool_backlog_records[5m])) > 1000
    for: 10m
    labels:
      severity: ticket
    annotations:
      summary: '{{ $value | printf "%.0f" }} records of gateway {{ $labels.instance }} wait for PostgreSQL.'
      description: Over 1,000 records stay in a gateway's spool, so reports from PostgreSQL lack them.
      command: tailgate check
      runbook: docs/alerts.md#tailgatespoolbacklog
  - alert: TailgateUpkeepFailed
    expr: sum by (project_id, location, cluster, namespace, pool, kind) (increase(tailgate_fleet_events_total{kind=~"discovery_failed|settings_rejected|warmup_failed"}[30m])) > 0
    for: 5m
    labels:
      severity: ticket
    annotations:
      summary: A gateway reported {{ $labels.kind }}{{ if ne $labels.pool "none" }} for pool {{ $labels.pool }}{{ end }}.
      description: In the last 30 minutes, discovery or a warm-up failed, or new settings were rejected. The gateway goes on with the replicas and settings that it had.
      command: tailgate check
      runbook: docs/alerts.md#tailgateupkeepfailed
  - alert: TailgateMetricsAbsent
    expr: absent(tailgate_dropped_total)
    for: 10m
    labels:
      severity: ticket
    annotations:
      summary: No gateway's metrics arrive.
      description: No gateway is being scraped, so the other alerts can't fire.
      command: tailgate check
      runbook: docs/alerts.md#tailgatemetricsabsent
  - alert: TailgateReplicaSlow
    expr: |-
      (sum by (project_id, location, cluster, namespace, pool, model, replica) (increase(gen_ai_server_time_per_output_token_seconds_sum[10m])) / (sum by (project_id, location, cluster, namespace, pool, model, replica) (increase(gen_ai_server_time_per_output_token_seconds_count[10m])) >= 20))
      / ((sum by (project_id, location, cluster, namespace, pool, model) (increase(gen_ai_server_time_per_output_token_seconds_sum[10m])) - ignoring (replica) group_right sum by (project_id, location, cluster, namespace, pool, model, replica) (increase(gen_ai_server_time_per_output_token_seconds_sum[10m])))
        / ((sum by (project_id, location, cluster, namespace, pool, model) (increase(gen_ai_server_time_per_output_token_seconds_count[10m])) - ignoring (replica) group_right sum by (project_id, location, cluster, namespace, pool, model, replica) (increase(gen_ai_server_time_per_output_token_seconds_count[10m]))) >= 20)) > 1.5
      and histogram_quantile(0.5, sum by (project_id, location, cluster, namespace, pool, model, replica, le) (increase(gen_ai_server_time_per_output_token_seconds_bucket[10m])))
        > 1.2 * histogram_quantile(0.5, (sum by (project_id, location, cluster, namespace, pool, model, le) (increase(gen_ai_server_time_per_output_token_seconds_bucket[10m])) - ignoring (replica) group_right sum by (project_id, location, cluster, namespace, pool, model, replica, le) (increase(gen_ai_server_time_per_output_token_seconds_bucket[10m]))))
      unless on (project_id, location, cluster, namespace) max_over_time(tailgate:event_loop_lag_seconds:rate5m[10m]) > 0.4
    for: 10m
    labels:
      severity: ticket
    annotations:
      summary: Replica {{ $labels.replica }} of pool {{ $labels.pool }} takes {{ $value | printf "%.1f" }} times as long per token of {{ $labels.model }} as its peers.
      description: A replica's mean time per output token is over 1.5 times that of the model's other replicas, and its median is higher too. It takes 20 streams a side in 10 minutes, and is quiet while a gateway is overloaded.
      command: tailgate report --since 1h
      runbook: docs/alerts.md#tailgatereplicaslow
  - alert: TailgateStalls
    expr: |-
      (sum by (project_id, location, cluster, namespace, pool, replica) (increase(tailgate_stalls_total[10m])) >= 5)
      / sum by (project_id, location, cluster, namespace, pool, replica) (increase(tailgate_requests_total[10m])) > 0.01
    for: 5m
    labels:
      severity: ticket
    annotations:
      summary: Replica {{ $labels.replica }} of pool {{ $labels.pool }} has {{ $value | printf "%.2f" }} stalls a request.
      description: A replica had at least 5 silences above `timeouts.stall` in 10 minutes, and more than one per 100 requests.
      command: tailgate report --since 1h
      runbook: docs/alerts.md#tailgatestalls
  - alert: TailgateReplicaFrozen
    expr: |-
      sum by (project_id, location, cluster, namespace, pool, replica) (last_over_time(tailgate_stalled_streams[2m])) > 0
      and max by (project_id, location, cluster, namespace, pool, replica) (increase(tailgate_engine_generated_tokens_total[2m])) == 0
    for: 2m
    labels:
      severity: page
    annotations:
      summary: Replica {{ $labels.replica }} of pool {{ $labels.pool }} gives no tokens while {{ $value | printf "%.0f" }} streams wait.
      description: Streams are silent right now, and the engine's own token counter stands still. Such streams aren't counted as stalls until they end.
      command: tailgate find --around now --window 10m --replica '{{ reReplaceAll `'` `'\''` $labels.replica }}'
      runbook: docs/alerts.md#tailgatereplicafrozen
  - alert: TailgateBrokenStreams
    expr: |-
      (sum by (project_id, location, cluster, namespace, pool, replica) (increase(tailgate_requests_total{outcome=~"truncated|idle_timeout|response_timeout|shutdown"}[10m])) >= 5)
      / sum by (project_id, location, cluster, namespace, pool, replica) (increase(tailgate_requests_total[10m])) > 0.02
    for: 5m
    labels:
      severity: page
    annotations:
      summary: '{{ $value | humanizePercentage }} of the answers of replica {{ $labels.replica }} in pool {{ $labels.pool }} break off.'
      description: At least 5 of a replica's requests in 10 minutes, and over 2%, ended as `truncated`, `idle_timeout`, `response_timeout` or `shutdown`.
      command: tailgate report --since 1h
      runbook: docs/alerts.md#tailgatebrokenstreams
  - alert: TailgateRequestsFail
    expr: |-
      (sum by (project_id, location, cluster, namespace, pool) (increase(tailgate_requests_total{outcome=~"upstream_error|first_token_timeout"}[10m])) >= 5)
      / sum by (project_id, location, cluster, namespace, pool) (increase(tailgate_requests_total[10m])) > 0.05
    for: 5m
    labels:
      severity: page
    annotations:
      summary: '{{ $value | humanizePercentage }} of the requests to pool {{ $labels.pool }} fail.'
      description: At least 5 of a pool's requests in 10 minutes, and over 5%, ended as `upstream_error` or `first_token_timeout`, after any retries.
      command: tailgate report --since 1h
      runbook: docs/alerts.md#tailgaterequestsfail
  - alert: TailgateRateLimited
    expr: |-
      (sum by (project_id, location, cluster, namespace, pool) (increase(tailgate_rate_limited_total[10m])) >= 5)
      / sum by (project_id, location, cluster, namespace, pool) (increase(tailgate_requests_total[10m]) or increase(tailgate_retries_total[10m])) > 0.02
    for: 5m
    labels:
      severity: ticket
    annotations:
      summary: Pool {{ $labels.pool }} answers 429 or 529 to {{ $value | humanizePercentage }} of its calls.
      description: A pool answered 429 or 529 to at least 5 calls in 10 minutes, and to over 2%. Those that a retry or a fallback hid count too.
      command: tailgate report --since 1h
      runbook: docs/alerts.md#tailgateratelimited
  - alert: TailgateEngineQueueing
    expr: |-
      max by (project_id, location, cluster, namespace, pool, replica) (increase(tailgate_engine_queued_seconds_total[5m]))
        / (max by (project_id, location, cluster, namespace, pool, replica) (increase(tailgate_engine_dequeued_requests_total[5m])) >= 5) > 1
      or max by (project_id, location, cluster, namespace, pool, replica) (min_over_time(tailgate_engine_waiting_requests[5m])) > 0
    for: 10m
    labels:
      severity: ticket
    annotations:
      summary: Requests queue inside replica {{ $labels.replica }} of pool {{ $labels.pool }}.
      description: By the engine's own counters, the mean queue time is over 1 s, or the queue wasn't empty at any scrape for 5 minutes.
      command: tailgate report --since 1h
      runbook: docs/alerts.md#tailgateenginequeueing
  - alert: TailgateKVPressure
    expr: |-
      max by (project_id, location, cluster, namespace, pool, replica) (avg_over_time(tailgate_engine_kv_usage_ratio[5m]))
      and (max by (project_id, location, cluster, namespace, pool, replica) (increase(tailgate_engine_preemptions_total[5m])) >= 3
        or (max by (project_id, location, cluster, namespace, pool, replica) (avg_over_time(tailgate_engine_kv_usage_ratio[5m])) > 0.9
          and max by (project_id, location, cluster, namespace, pool, replica) (avg_over_time(tailgate_engine_waiting_requests[5m])) >= 1))
    for: 10m
    labels:
      severity: ticket
    annotations:
      summary: Replica {{ $labels.replica }} of pool {{ $labels.pool }} is short of KV memory, at {{ $value | humanizePercentage }} in use.
      description: An engine preempts 3 or more requests in 5 minutes, or has requests waiting while its KV memory is over 90% full. Full memory alone harms nobody.
      command: tailgate report --since 1h
      runbook: docs/alerts.md#tailgatekvpressure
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
      description: A class in `slos` burns its budget at over 14.4 times the rate that it can sustain, over both 1 hour and 5 minutes, or at over 6 times over both 6 hours and 30 minutes. At least 10 requests have missed.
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
      description: A class burns its budget at over 3 times the rate that it can sustain, over both 1 day and 2 hours, or above that rate over both 3 days and 6 hours. At least 10 requests have missed.
      command: tailgate report --since 1d
      runbook: docs/alerts.md#tailgatesloslowburn

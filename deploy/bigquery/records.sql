-- One row for each request, with the columns of `tailgate export` in their order. Lists and labels
-- are JSON text. To keep records for a year, add OPTIONS (partition_expiration_days = 365).
--
--   bq mk --dataset tailgate
--   bq query --nouse_legacy_sql < records.sql
CREATE TABLE IF NOT EXISTS tailgate.records (
  record_id STRING NOT NULL, request_id STRING, upstream_request_id STRING, trace_id STRING,
  started_at TIMESTAMP NOT NULL, gateway STRING, source STRING, pool STRING, replica STRING,
  replica_labels STRING, model STRING, operation STRING, dialect STRING, stream BOOL, app STRING,
  user STRING, session STRING, run STRING, request_class STRING, template STRING, thinking STRING,
  max_tokens INT64, choices INT64, has_tools BOOL, structured_output BOOL, images INT64,
  prompt_bytes INT64, status INT64, finish_reason STRING, attempts INT64, failed_attempts STRING,
  client_retry INT64, outcome STRING, error_reason STRING, error_status INT64, input_tokens INT64,
  cached_tokens INT64, cache_write_tokens INT64, output_tokens INT64, reasoning_tokens INT64,
  prefix STRING, cache STRING, miss_reason STRING, changed_part STRING, changed_offset INT64,
  cost FLOAT64, upload_ms FLOAT64, gateway_ms FLOAT64, wait_ms FLOAT64, retry_ms FLOAT64,
  connect_ms FLOAT64, upstream_ttft_ms FLOAT64, headers_ms FLOAT64, queue_ms FLOAT64,
  prefill_ms FLOAT64, ttft_ms FLOAT64, first_answer_ms FLOAT64, decode_ms FLOAT64,
  tpot_ms FLOAT64, chunks INT64, reads INT64, median_gap_ms FLOAT64, max_gap_ms FLOAT64,
  gaps STRING, stalls INT64, held_ms FLOAT64, client_blocked_ms FLOAT64, loop_lag_ms FLOAT64,
  finish_ms FLOAT64, total_ms FLOAT64, inflight INT64, `limit` INT64, mode STRING,
  engine_running INT64, engine_waiting INT64, kv_usage FLOAT64, gpu_usage FLOAT64,
  replica_age_s FLOAT64, signals_age_ms FLOAT64, kv_usage_max FLOAT64, engine_waiting_max INT64,
  replica_preemptions INT64, engine STRING, is_provider BOOL, engine_hit_rate FLOAT64,
  engine_deferred_max INT64
)
PARTITION BY DATE(started_at)
CLUSTER BY model, replica;

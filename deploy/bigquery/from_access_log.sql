-- Adds the gateways' access log, which GKE has put into Cloud Logging. Link its bucket once:
--
--   gcloud logging buckets update _Default --location=global --enable-analytics
--   gcloud logging links create logs --bucket=_Default --location=global
--
-- Then schedule this query for every hour. Each run reads the last three hours, so one that is
-- missed loses nothing, and a request is added once. The log has only these fields of a record.
INSERT INTO tailgate.records (
  started_at, request_id, record_id, trace_id, pool, replica, model, operation, app, status,
  outcome, error_reason, attempts, input_tokens, cached_tokens, output_tokens, wait_ms, ttft_ms,
  tpot_ms, stalls, total_ms
)
WITH logged AS (
  -- Cloud Logging keeps every number as a float, so 200 may come back as 200.0.
  SELECT
    SAFE_CAST(JSON_VALUE(json_payload, '$.started_at') AS TIMESTAMP) AS started_at,
    JSON_VALUE(json_payload, '$.request_id') AS request_id,
    JSON_VALUE(json_payload, '$.record_id') AS record_id,
    JSON_VALUE(json_payload, '$.trace_id') AS trace_id,
    JSON_VALUE(json_payload, '$.pool') AS pool,
    JSON_VALUE(json_payload, '$.replica') AS replica,
    JSON_VALUE(json_payload, '$.model') AS model,
    JSON_VALUE(json_payload, '$.operation') AS operation,
    JSON_VALUE(json_payload, '$.app') AS app,
    CAST(SAFE_CAST(JSON_VALUE(json_payload, '$.status') AS FLOAT64) AS INT64) AS status,
    JSON_VALUE(json_payload, '$.outcome') AS outcome,
    JSON_VALUE(json_payload, '$.error_reason') AS error_reason,
    CAST(SAFE_CAST(JSON_VALUE(json_payload, '$.attempts') AS FLOAT64) AS INT64) AS attempts,
    CAST(SAFE_CAST(JSON_VALUE(json_payload, '$.input_tokens') AS FLOAT64) AS INT64) AS input_tokens,
    CAST(SAFE_CAST(JSON_VALUE(json_payload, '$.cached_tokens') AS FLOAT64) AS INT64) AS cached_tokens,
    CAST(SAFE_CAST(JSON_VALUE(json_payload, '$.output_tokens') AS FLOAT64) AS INT64) AS output_tokens,
    SAFE_CAST(JSON_VALUE(json_payload, '$.wait_ms') AS FLOAT64) AS wait_ms,
    SAFE_CAST(JSON_VALUE(json_payload, '$.ttft_ms') AS FLOAT64) AS ttft_ms,
    SAFE_CAST(JSON_VALUE(json_payload, '$.tpot_ms') AS FLOAT64) AS tpot_ms,
    CAST(SAFE_CAST(JSON_VALUE(json_payload, '$.stalls') AS FLOAT64) AS INT64) AS stalls,
    SAFE_CAST(JSON_VALUE(json_payload, '$.total_ms') AS FLOAT64) AS total_ms
  FROM logs._AllLogs
  WHERE timestamp >= TIMESTAMP_SUB(@run_time, INTERVAL 3 HOUR) AND log_id = 'stdout'
)
SELECT * FROM logged
WHERE record_id IS NOT NULL AND outcome IS NOT NULL
  AND started_at >= TIMESTAMP_SUB(@run_time, INTERVAL 1 DAY)
  AND record_id NOT IN (
    SELECT record_id FROM tailgate.records
    WHERE started_at >= TIMESTAMP_SUB(@run_time, INTERVAL 1 DAY)
  )
QUALIFY ROW_NUMBER() OVER (PARTITION BY record_id) = 1;

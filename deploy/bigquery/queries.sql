-- Questions for the whole fleet. They use only fields that the access log has too. Each reads the
-- days from @since on: pass --parameter=since:TIMESTAMP:2026-03-01 to `bq query`.

-- Percentiles by day and model. They are approximate. Cancelled and timed-out requests would have
-- taken longer than their total_ms, so they are left out.
SELECT
  DATE(started_at) AS day, model, COUNT(*) AS requests,
  APPROX_QUANTILES(total_ms, 100)[OFFSET(50)] AS p50_ms,
  APPROX_QUANTILES(total_ms, 100)[OFFSET(99)] AS p99_ms
FROM tailgate.records
WHERE started_at >= @since AND outcome = 'ok'
GROUP BY day, model
ORDER BY day, model;

-- The hours in which a replica took half as long again for a token as its model's other replicas.
WITH hours AS (
  SELECT
    TIMESTAMP_TRUNC(started_at, HOUR) AS began, model, replica,
    COUNT(*) AS requests, SUM(tpot_ms) AS sum_ms
  FROM tailgate.records
  WHERE started_at >= @since AND outcome = 'ok' AND tpot_ms IS NOT NULL
  GROUP BY began, model, replica
),
compared AS (
  SELECT
    began, model, replica, requests, sum_ms / requests AS tpot_ms,
    SAFE_DIVIDE(
      SUM(sum_ms) OVER fleet - sum_ms, SUM(requests) OVER fleet - requests
    ) AS others_tpot_ms
  FROM hours
  WINDOW fleet AS (PARTITION BY began, model)
)
SELECT * FROM compared
WHERE requests >= 20 AND tpot_ms > 1.5 * others_tpot_ms
ORDER BY began, model, replica;

-- What each app used, and how much of it failed or came from the cache.
SELECT
  app, COUNT(*) AS requests, COUNTIF(outcome != 'ok') AS not_ok,
  SUM(input_tokens) AS input, SUM(output_tokens) AS output,
  ROUND(
    100 * SAFE_DIVIDE(SUM(cached_tokens), SUM(IF(cached_tokens IS NULL, NULL, input_tokens))), 1
  ) AS cached_percent
FROM tailgate.records
WHERE started_at >= @since
GROUP BY app
ORDER BY requests DESC;

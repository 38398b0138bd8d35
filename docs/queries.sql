-- Queries on the store. Each says which database it is for, and the tests run it there.
-- They cover the whole store, so add a period. record.md explains the fields.


-- # Percentiles
-- Cancelled and timed-out requests would have taken longer than their total_ms, so they are left
-- out. Put ttft_ms or tpot_ms in place of total_ms for theirs.

-- For PostgreSQL:
SELECT model, count(*) AS requests,
       percentile_disc(0.5) WITHIN GROUP (ORDER BY total_ms) AS p50_ms,
       percentile_disc(0.9) WITHIN GROUP (ORDER BY total_ms) AS p90_ms,
       percentile_disc(0.99) WITHIN GROUP (ORDER BY total_ms) AS p99_ms
FROM records WHERE outcome = 'ok' AND total_ms IS NOT NULL
GROUP BY model ORDER BY model;

-- For SQLite:
WITH ranked AS (
    SELECT model, total_ms, cume_dist() OVER (PARTITION BY model ORDER BY total_ms) AS place
    FROM records WHERE outcome = 'ok' AND total_ms IS NOT NULL
)
SELECT model, count(*) AS requests,
       min(total_ms) FILTER (WHERE place >= 0.5) AS p50_ms,
       min(total_ms) FILTER (WHERE place >= 0.9) AS p90_ms,
       min(total_ms) FILTER (WHERE place >= 0.99) AS p99_ms
FROM ranked GROUP BY model ORDER BY model;


-- # Workload or system
-- This sets the slowest tenth of each model's streams beside the rest. If only the token counts
-- differ, the slow ones did more work. If tpot_ms is higher, or ttft_ms without a longer prompt,
-- the system was slower.

-- For PostgreSQL and SQLite:
WITH ranked AS (
    SELECT model, input_tokens, output_tokens, ttft_ms, tpot_ms,
           ntile(10) OVER (PARTITION BY model ORDER BY total_ms) AS tenth
    FROM records WHERE outcome = 'ok' AND tpot_ms IS NOT NULL
)
SELECT model, CASE tenth WHEN 10 THEN 'slowest tenth' ELSE 'rest' END AS requests,
       round(avg(input_tokens)) AS input_tokens, round(avg(output_tokens)) AS output_tokens,
       round(avg(ttft_ms)) AS ttft_ms, round(avg(tpot_ms)) AS tpot_ms
FROM ranked GROUP BY 1, 2 ORDER BY 1, 2;


-- # Replicas side by side
-- A replica is slow if its tpot_ms is higher at the same inflight, and overloaded if both are
-- higher.

-- For PostgreSQL and SQLite:
SELECT model, replica, replica_labels ->> 'node' AS node, count(*) AS requests,
       count(*) FILTER (WHERE outcome <> 'ok') AS not_ok, round(avg(inflight), 1) AS inflight,
       round(avg(upstream_ttft_ms)) AS ttft_ms, round(avg(tpot_ms)) AS tpot_ms,
       sum(stalls) AS stalls
FROM records WHERE replica IS NOT NULL
GROUP BY 1, 2, 3 ORDER BY 1, 2;


-- # Slow requests over time
-- Slow is above 5 seconds here. Hours are in UTC.

-- For PostgreSQL:
SELECT to_char(started_at AT TIME ZONE 'UTC', 'YYYY-MM-DD HH24:00') AS hour, count(*) AS requests,
       round(100.0 * count(*) FILTER (WHERE total_ms > 5000) / count(*), 1) AS slow_percent
FROM records GROUP BY 1 ORDER BY 1;

-- For SQLite:
SELECT strftime('%Y-%m-%d %H:00', started_at) AS hour, count(*) AS requests,
       round(100.0 * count(*) FILTER (WHERE total_ms > 5000) / count(*), 1) AS slow_percent
FROM records GROUP BY 1 ORDER BY 1;


-- # Cache hit rate by template
-- Only requests whose upstream reported a cached count can tell.

-- For PostgreSQL and SQLite:
SELECT template, count(*) AS requests,
       round(100.0 * sum(cached_tokens) / sum(input_tokens), 1) AS hit_percent,
       round(avg(ttft_ms) FILTER (WHERE cache = 'hit')) AS hit_ttft_ms,
       round(avg(ttft_ms) FILTER (WHERE cache = 'miss')) AS miss_ttft_ms
FROM records WHERE cache IN ('hit', 'miss') AND input_tokens > 0
GROUP BY template ORDER BY sum(input_tokens - cached_tokens) DESC;


-- # Failed attempts
-- What the gateway retried or gave up on, by the replica that failed.

-- For PostgreSQL:
SELECT attempt.replica, attempt.reason, count(*) AS attempts, round(sum(attempt.ms)) AS lost_ms
FROM records, jsonb_to_recordset(failed_attempts) AS attempt (replica text, reason text, ms float8)
GROUP BY 1, 2 ORDER BY lost_ms DESC;

-- For SQLite:
SELECT value ->> 'replica' AS replica, value ->> 'reason' AS reason, count(*) AS attempts,
       round(sum(value ->> 'ms')) AS lost_ms
FROM records, json_each(failed_attempts)
GROUP BY 1, 2 ORDER BY lost_ms DESC;


-- # Client retries
-- A request ID that comes again is a client's retry. spent_ms leaves out its pauses in between.

-- For PostgreSQL and SQLite:
SELECT request_id, count(*) AS tries, round(sum(total_ms)) AS spent_ms,
       count(*) FILTER (WHERE outcome = 'ok') AS succeeded
FROM records WHERE request_id IS NOT NULL
GROUP BY request_id HAVING count(*) > 1 ORDER BY spent_ms DESC LIMIT 20;


-- # Fleet events
-- Each gateway reports what it saw, so with several, one change has a row from each.

-- For PostgreSQL and SQLite:
SELECT replica, kind, count(*) AS times, count(DISTINCT gateway) AS gateways
FROM fleet_events WHERE kind IN ('restarted', 'ejected')
GROUP BY 1, 2 ORDER BY times DESC;

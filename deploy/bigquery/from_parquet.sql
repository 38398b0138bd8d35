-- Adds an export, which has every field. Run this for each store, once a day:
--
--   since=$(date -u -d '2 days ago' +%FT%TZ)
--   tailgate export records.parquet --since "$since"
--   bq load --replace --source_format=PARQUET tailgate.exported records.parquet
--   bq query --nouse_legacy_sql --parameter="since:TIMESTAMP:$since" < from_parquet.sql
--
-- Exports may overlap. A record replaces the row of its request, also one from the access log.
BEGIN TRANSACTION;

DELETE FROM tailgate.records
WHERE started_at >= @since AND record_id IN (SELECT record_id FROM tailgate.exported);

INSERT INTO tailgate.records SELECT * FROM tailgate.exported WHERE started_at >= @since;

COMMIT TRANSACTION;

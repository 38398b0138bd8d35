# The image's own entry point would make the gateways superusers, and would read the password only
# once, so that a new Secret would lock them out.
set -eu
run_sql() {
  postgres --single -j -D "$1" -c exit_on_error=on -c log_min_error_statement=panic postgres >/dev/null
}

if [ ! -d "$PGDATA" ]; then
  # It is made under another name, so that a pod that is killed halfway starts afresh.
  new=$PGDATA.new
  rm -rf "$new"
  initdb --pgdata "$new" --encoding UTF8 --locale C --auth reject --no-instructions
  printf 'local all all peer\nhost tailgate tailgate all scram-sha-256\n' >"$new/pg_hba.conf"
  echo 'CREATE ROLE tailgate LOGIN' | run_sql "$new"
  echo 'CREATE DATABASE tailgate OWNER tailgate' | run_sql "$new"
  mv "$new" "$PGDATA"
fi
chmod 700 "$PGDATA" # Kubernetes may open a volume to its group, which PostgreSQL refuses.
rm -f "$PGDATA/postmaster.pid" # After a crash it names process 1, which is this shell.
printf 'ALTER ROLE tailgate PASSWORD $quote$%s$quote$' "$PASSWORD" | run_sql "$PGDATA"

# Gateways keep the records to half of the room. The rest is for the log, and for deleted rows
# until a vacuum frees them. Parallel queries could outgrow a container's 64 MB of /dev/shm.
disk_mb=$(df -m --output=size "$PGDATA" | tail -n 1)
room_mb=$((disk_mb - 128)) # PostgreSQL needs that much for itself.
exec postgres -c listen_addresses='*' -c max_parallel_workers_per_gather=0 \
  -c tailgate.max_size=$((room_mb / 2))MB -c max_wal_size=$((32 + room_mb / 16))MB \
  -c autovacuum_vacuum_scale_factor=0.05

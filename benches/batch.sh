#!/usr/bin/env bash
# `leeway batch` against a provider that sets no limit. It needs nginx and GNU time.
set -euo pipefail
cd "$(dirname "$0")/.."
[ -n "${LEEWAY:-}" ] || cargo build -q --release -p tower-leeway-cli
leeway=${LEEWAY:-${CARGO_TARGET_DIR:-target}/release/leeway}
work=$(mktemp -d)
trap 'kill $(jobs -p); rm -rf "$work"' EXIT

cat >"$work/nginx.conf" <<'CONF'
daemon off; master_process off; pid pid; error_log log;
events { worker_connections 4096; }
http {
    access_log off; keepalive_requests 100000000; default_type application/json;
    client_body_temp_path .; proxy_temp_path .; fastcgi_temp_path .; uwsgi_temp_path .; scgi_temp_path .;
    server {
        listen 127.0.0.1:19003 backlog=4096;
        return 200 '{"choices":[{"message":{"content":"An answer."}}],"usage":{"prompt_tokens":60,"completion_tokens":3}}';
    }
}
CONF
nginx -p "$work" -c nginx.conf -e stderr &
prompt=$(printf 'word %.0s' $(seq 50))

run() {
    command time -o "$work/time" -f '%e %M' "$leeway" batch "$work/in" --url http://127.0.0.1:19003 -o "$work/out" 2>/dev/null
    awk -v name="$1" -v lines="$2" '{ printf "%-20s%8.1f%16d%8d\n", lines " " name, $1, lines / $1, $2 / 1000 }' "$work/time"
}
printf '%-20s%8s%16s%8s\n' lines seconds "lines a second" MB
for lines in 10000 100000 1000000; do
    seq -f '{"custom_id":"%.0f","url":"/v1/chat/completions","body":{"model":"m","messages":[{"role":"user","content":"'"$prompt"'"}]}}' $lines >"$work/in"
    rm -f "$work/out"
    run sent $lines
done
run resumed 1000000

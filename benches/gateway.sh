#!/usr/bin/env bash
# The gateway beside nginx as a plain proxy, each on core 1. wrk and the upstream share core 0.
# It needs Linux, nginx and wrk.
set -euo pipefail
cd "$(dirname "$0")/.."
[ -n "${LEEWAY:-}" ] || cargo build -q --release -p tower-leeway-cli
leeway=${LEEWAY:-${CARGO_TARGET_DIR:-target}/release/leeway}
seconds=${SECONDS_EACH:-5}
work=$(mktemp -d)
chmod 755 "$work"
trap 'kill $(jobs -p); rm -rf "$work"' EXIT
ulimit -n "$(ulimit -Hn)"

text() { head -c "$1" /dev/zero | tr '\0' x | sed 's/xxxxx/word /g'; }
usage='"usage":{"prompt_tokens":240,"completion_tokens":60,"total_tokens":300}'
event='data: {"id":"chatcmpl-1","object":"chat.completion.chunk","choices":[{"index":0,"delta":{"content":" word"},"finish_reason":null}]}\n\n'
events=$(for _ in $(seq 25); do printf %s "$event"; done)

start_nginx() { # name, core, servers
    cat >"$work/$1.conf" <<CONF
daemon off; master_process off; pid $1.pid; error_log $1.log;
events { worker_connections 20000; }
http {
    access_log off; keepalive_requests 100000000; client_body_buffer_size 256k;
    client_body_temp_path .; proxy_temp_path .; fastcgi_temp_path .; uwsgi_temp_path .; scgi_temp_path .;
    $3
}
CONF
    taskset -c "$2" nginx -p "$work" -c "$1.conf" -e stderr &
}

start_nginx upstream 0 "server {
    listen 127.0.0.1:19000 backlog=8192;
    add_header x-ratelimit-limit-requests 1000000000; add_header x-ratelimit-limit-tokens 900000000000000;
    add_header x-ratelimit-remaining-requests 999999999; add_header x-ratelimit-remaining-tokens 899999999990000;
    add_header x-ratelimit-reset-requests 1ms; add_header x-ratelimit-reset-tokens 1ms;
    location /v1 { default_type application/json; return 200 '{\"choices\":[{\"message\":{\"content\":\"$(text 240)\"},\"finish_reason\":\"stop\"}],$usage}'; }
    location /stream { default_type text/event-stream; return 200 '${events}data: {$usage}\n\ndata: [DONE]\n\n'; }
    location /open { default_type text/event-stream; limit_rate 300; return 200 '$events'; }
}"
start_nginx proxy 1 "upstream provider { server 127.0.0.1:19000; keepalive 128; keepalive_requests 100000000; }
server {
    listen 127.0.0.1:19001;
    location / { proxy_pass http://provider; proxy_http_version 1.1; proxy_set_header Connection ''; }
}"
taskset -c 1 "$leeway" serve --upstream http://127.0.0.1:19000 --listen 127.0.0.1:19002 &>/dev/null &
gateway=$!
sleep 1

for size in 940 100000; do
    cat >"$work/$size.lua" <<LUA
wrk.method = "POST"
wrk.headers["Content-Type"] = "application/json"
wrk.headers["Authorization"] = "Bearer sk-0123456789abcdefghijklmnopqrstuvwxyz"
wrk.body = '{"model":"m","messages":[{"role":"user","content":"$(text $size)"}]}'
function done(summary, latency)
  assert(summary.errors.status == 0, "some calls failed")
  io.stderr:write(string.format("%.0f %d\n", summary.requests / summary.duration * 1e6, latency:percentile(50)))
end
LUA
done

load() { # port, connections, size, path
    { taskset -c 0 wrk -t1 -c"$2" -d"${seconds}s" --timeout 60s -s "$work/$3.lua" "http://127.0.0.1:$1/$4/chat/completions" >/dev/null; } 2>&1
}
kilobytes() { awk '/VmRSS/ { print $2 }' "/proc/$gateway/status"; }
row() { # name, column of the result, then as for load
    local ours=() theirs=()
    for _ in 1 2 3; do
        theirs+=("$(load 19001 "${@:3}" | cut -d' ' -f"$2")")
        ours+=("$(load 19002 "${@:3}" | cut -d' ' -f"$2")")
    done
    median() { printf '%s\n' "$@" | sort -n | sed -n 2p; }
    awk -v name="$1" -v a="$(median "${ours[@]}")" -v b="$(median "${theirs[@]}")" \
        'BEGIN { printf "%-44s%8d%8d%7.2f\n", name, a, b, a / b }'
}

load 19002 64 940 v1 >/dev/null
printf '%-44s%8s%8s%7s\n' "" ours nginx ratio
row "calls a second, 1 KB, 64 connections" 1 64 940 v1
echo "memory at 64 connections: $(($(kilobytes) / 1000)) MB"
row "median microseconds, 1 KB, 1 connection" 2 1 940 v1
row "calls a second, streamed answers of 4 KB" 1 64 940 stream
before=$(kilobytes)
seconds=9 load 19002 5000 940 open >/dev/null &
sleep 7
open=$(curl -s http://127.0.0.1:19002/_leeway/metrics | awk '/^leeway_in_flight/ { print $2 }')
echo "memory for each of $open open streams: $((($(kilobytes) - before) / open)) KB"
wait $!
row "calls a second, 100 KB prompts" 1 64 100000 v1

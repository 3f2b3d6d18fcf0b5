// @ts-check
// Each user enqueues a job, and asks after it once a second until it is done.
import { check, sleep } from "k6";
import http from "k6/http";

const gateway = __ENV.GATEWAY ?? "http://127.0.0.1:8080";

/** @type {import("k6/options").Options} */
export const options = {
  stages: [100, 500, 1000, 100].flatMap((target) => [
    { duration: "10s", target },
    { duration: "35s", target },
  ]),
  thresholds: {
    "http_req_duration{name:enqueue}": ["p(95)<25"],
    "http_req_duration{name:status}": ["p(95)<25"],
    http_req_failed: ["rate==0"],
    checks: ["rate==1"],
  },
};

/** @returns {void} */
export default function () {
  const job = JSON.stringify({ prompt: "Say hello.", model: "simulated", priority: 1 + (__ITER % 3) });
  const id = http.post(`${gateway}/enqueue`, job, { tags: { name: "enqueue" } }).json("request_id");
  let status;
  do {
    sleep(1);
    status = http.get(`${gateway}/status/${id}`, { tags: { name: "status" } }).json("status");
  } while (status === "queued" || status === "processing");
  check(status, { completed: (it) => it === "completed" });
}

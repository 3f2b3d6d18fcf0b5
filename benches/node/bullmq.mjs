// @ts-check
// BullMQ's side of `jobs.rs`. It prints the jobs a second.
import { Queue, Worker } from "bullmq";

const [port, jobs, atOnce] = process.argv.slice(2).map(Number);
const connection = { host: "127.0.0.1", port };
const queue = new Queue("bench", { connection });
const worker = new Worker("bench", async () => "done", { connection, concurrency: atOnce });
await Promise.all([queue.waitUntilReady(), worker.waitUntilReady()]);

let [added, completed] = [0, 0];
/** @returns {Promise<void>} */
async function produce() {
  while (added++ < jobs) await queue.add("job", { prompt: "x".repeat(200) });
}
/** @type {Promise<void>} */
const allDone = new Promise((done) => worker.on("completed", () => ++completed === jobs && done()));

const started = performance.now();
await Promise.all([allDone, ...Array.from({ length: atOnce }, produce)]);
console.log(jobs / ((performance.now() - started) / 1000));
await Promise.all([worker.close(), queue.close()]);

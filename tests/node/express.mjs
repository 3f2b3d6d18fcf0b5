// Serves one route for each of express-rate-limit's header modes, and prints its address.
import express from "express";
import { rateLimit } from "express-rate-limit";

const app = express();
for (const mode of ["legacy", "draft-6", "draft-7", "draft-8"]) {
  const legacyHeaders = mode === "legacy";
  const standardHeaders = !legacyHeaders && mode;
  const limiter = rateLimit({ windowMs: 10_000, limit: 300, legacyHeaders, standardHeaders });
  app.get(`/${mode}`, limiter, (_, response) => response.send("ok"));
}
const server = app.listen(0, "127.0.0.1", () => console.log(`127.0.0.1:${server.address().port}`));

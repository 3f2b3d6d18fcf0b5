-- Applies a batch of the operations in `op.rs`, as `sqlite/rules.rs` does. Times are milliseconds
-- on this server's clock.

---@alias JobError {kind: string, message: string}

---What the hash `jobs` holds under each id, in MessagePack.
---@class Job
---@field number integer Its order of arrival.
---@field hash string Of its payload.
---@field size integer
---@field priority integer
---@field enqueued integer
---@field expires? integer
---@field state? 'ready'|'delayed'|'processing'|'completed'|'dead'
---@field token integer
---@field attempts integer
---@field lost_leases integer
---@field errors? JobError[]
---@field kind? string The kind that it is listed under, if it is dead.

-- `texts` holds a job's payload, and then its result. `due` holds when it expires, is ready, loses
-- its lease or is deleted.
local counts_key, jobs_key, texts_key, due_key, dead_key, kinds_key, news_key, probe_key = unpack(KEYS)
local ready_keys = { KEYS[9], KEYS[10], KEYS[11] }
local batch = cjson.decode(ARGV[1])
local rules = batch.rules
local clock = redis.call('TIME')
local now = clock[1] * 1000 + math.floor(clock[2] / 1000)
-- Workers call more often than this, so a longer silence may have been an outage of ours. They are
-- then given as long again to renew their leases.
local SILENCE = 1000

-- Redis checks its memory only at a script's first write. These two change nothing: one finds out,
-- and the other lets results that are paid for be recorded all the same.
local is_out_of_memory = type(redis.pcall('SET', probe_key, '', 'XX')) == 'table'
redis.call('DEL', probe_key)

local stored_counts = redis.call('GET', counts_key)
local counts = stored_counts and cmsgpack.unpack(stored_counts) or {
  format = rules.format, serial = 0, bytes = 0, seen = 0, grace = 0,
  ready = 0, delayed = 0, processing = 0, completed = 0, dead = 0,
}
if counts.format ~= rules.format then
  local fault = 'ERR the jobs are in format %d, and this version reads %d'
  return redis.error_reply(string.format(fault, counts.format, rules.format))
end

---@return integer
local function serial()
  counts.serial = counts.serial + 1
  return counts.serial
end

---@param id string
---@return Job?
local function find(id)
  local packed = redis.call('HGET', jobs_key, id)
  return packed and cmsgpack.unpack(packed) or nil
end

---Dead letters sort by this, which their id follows.
---@param kind string
---@param number integer
---@return string
local function dead_place(kind, number)
  return kind .. '\0' .. string.format('%016.0f', number)
end

---Adds a job to the counts and lists of its state, or with -1 takes it out.
---@param id string
---@param job Job
---@param change 1|-1
local function list(id, job, change)
  counts[job.state] = counts[job.state] + change
  if job.state == 'dead' then
    local entry = dead_place(job.kind, job.number) .. id
    if change > 0 then redis.call('ZADD', dead_key, 0, entry) else redis.call('ZREM', dead_key, entry) end
    if redis.call('HINCRBY', kinds_key, job.kind, change) == 0 then redis.call('HDEL', kinds_key, job.kind) end
  elseif job.state ~= 'completed' then
    counts.bytes = counts.bytes + change * job.size
  end
  if job.state == 'ready' then
    local key = ready_keys[job.priority]
    if change > 0 then redis.call('ZADD', key, job.number, id) else redis.call('ZREM', key, id) end
  end
end

---Moves a job to a state, and saves it.
---@param id string
---@param job Job
---@param state 'ready'|'delayed'|'processing'|'completed'|'dead'
---@param due? integer
local function put(id, job, state, due)
  if job.state then list(id, job, -1) end
  if due then
    redis.call('ZADD', due_key, due, id)
  elseif job.state then
    redis.call('ZREM', due_key, id)
  end
  job.state, job.kind = state, state == 'dead' and job.errors[#job.errors].kind or nil
  list(id, job, 1)
  redis.call('HSET', jobs_key, id, cmsgpack.pack(job))
end

---@param id string
---@param job Job
local function delete(id, job)
  list(id, job, -1)
  redis.call('ZREM', due_key, id)
  redis.call('HDEL', jobs_key, id)
  redis.call('HDEL', texts_key, id)
end

---@param job Job
---@param error JobError
local function record(job, error)
  job.errors = job.errors or {}
  table.insert(job.errors, error)
end

---@param id string
---@param job Job
---@param error JobError
local function bury(id, job, error)
  record(job, error)
  put(id, job, 'dead')
end

---@param id string
---@param job Job
---@param delay integer
local function requeue(id, job, delay)
  if job.expires and job.expires <= now then
    bury(id, job, rules.expired)
  elseif delay == 0 then
    put(id, job, 'ready', job.expires)
  else
    put(id, job, 'delayed', math.min(now + delay, job.expires or math.huge))
  end
end

local function sweep()
  if counts.processing > 0 and now - counts.seen > SILENCE then counts.grace = now + SILENCE end
  for _, id in ipairs(redis.call('ZRANGEBYSCORE', due_key, '-inf', now, 'LIMIT', 0, rules.most_swept)) do
    local job = find(id)
    if not job then
      redis.call('ZREM', due_key, id)
    elseif job.state == 'completed' then
      delete(id, job)
    elseif job.state ~= 'processing' then
      requeue(id, job, 0)
    elseif now < counts.grace then
      redis.call('ZADD', due_key, counts.grace, id)
    else
      job.lost_leases = job.lost_leases + 1
      if job.lost_leases >= rules.most_lost_leases then bury(id, job, rules.lease_lost) else requeue(id, job, 0) end
    end
  end
end

---Adds a job to a reply, and gives the size of its payload. An empty table would be written as an
---object, so the list is made when it gets its first item.
---@param reply table
---@param id string
---@param job Job
---@return integer
local function show(reply, id, job)
  reply.jobs = reply.jobs or {}
  table.insert(reply.jobs, {
    id = id, number = job.number, token = job.token, priority = job.priority, attempts = job.attempts,
    errors = job.errors, payload = redis.call('HGET', texts_key, id) or 'null',
    expires_in = job.expires and job.expires - now or cjson.null,
  })
  return job.size
end

---@type table<string, fun(op: table): string|table>
local ops = {}

function ops.enqueue(op)
  local known = find(op.id)
  if known then return known.hash == op.hash and 'exists' or 'conflict' end
  if is_out_of_memory then return 'full' end
  if counts.dead >= rules.max_dead then return 'too_many_dead' end
  local unfinished = counts.ready + counts.delayed + counts.processing
  if unfinished >= rules.max_jobs or counts.bytes + #op.payload > rules.max_bytes then return 'full' end
  redis.call('HSET', texts_key, op.id, op.payload)
  requeue(op.id, {
    number = serial(), hash = op.hash, size = #op.payload, priority = op.priority, enqueued = now,
    expires = op.time_to_live > 0 and now + op.time_to_live or nil, token = 0, attempts = 0, lost_leases = 0,
  }, 0)
  return 'done'
end

function ops.take(op)
  if is_out_of_memory then return 'full' end
  local reply, left, bytes, old, any = {}, op.count, 0, now - rules.ageing, math.huge
  local turns = { { 2, op.aged[1], old }, { 3, op.aged[2], old }, { 1, left, any }, { 2, left, any }, { 3, left, any } }
  for _, turn in ipairs(turns) do
    local key, most, newest = ready_keys[turn[1]], math.min(turn[2], left), turn[3]
    for _, id in ipairs(most > 0 and counts.ready > 0 and redis.call('ZRANGE', key, 0, most - 1) or {}) do
      local job = find(id)
      if not job then
        redis.call('ZREM', key, id)
      elseif job.enqueued > newest or bytes > rules.most_listed_bytes then
        break
      elseif job.expires and job.expires <= now then
        requeue(id, job, 0)
      else
        job.token = serial()
        put(id, job, 'processing', now + op.lease)
        left, bytes = left - 1, bytes + show(reply, id, job)
      end
    end
  end
  local next_due = redis.call('ZRANGE', due_key, 0, 0, 'WITHSCORES')[2]
  reply.next_due = next_due and next_due - now or cjson.null
  return { jobs = reply }
end

function ops.settle(op)
  local job = find(op.id)
  if not job or job.token ~= op.token then return 'missing' end
  -- A late result is still good while nobody else has taken the job.
  if job.state ~= 'processing' and not (job.state == 'ready' and op.how == 'complete') then return 'missing' end
  job.attempts = op.attempts or job.attempts
  if op.how == 'renew' then
    redis.call('ZADD', due_key, now + op.lease, op.id)
  elseif op.how == 'complete' then
    job.errors = nil
    redis.call('HSET', texts_key, op.id, op.result)
    put(op.id, job, 'completed', now + rules.keep_results)
  elseif op.how == 'bury' then
    bury(op.id, job, op.error)
  else
    if op.error then record(job, op.error) end
    requeue(op.id, job, op.delay)
  end
  return 'done'
end

function ops.status(op)
  local job = find(op.id)
  if not job then return 'missing' end
  if job.state == 'completed' then return { completed = redis.call('HGET', texts_key, op.id) or 'null' } end
  if job.state == 'dead' then return { failed = job.errors[#job.errors] } end
  return job.state == 'processing' and 'processing' or 'queued'
end

function ops.stats()
  ---@type table<string, any>
  local stats = { ready = {}, is_out_of_memory = is_out_of_memory }
  for _, state in ipairs({ 'delayed', 'processing', 'completed', 'dead' }) do stats[state] = counts[state] end
  for priority, key in ipairs(ready_keys) do stats.ready[priority] = redis.call('ZCARD', key) end
  local kinds = redis.call('HGETALL', kinds_key)
  for index = 1, #kinds, 2 do
    stats.dead_by_kind = stats.dead_by_kind or {}
    stats.dead_by_kind[kinds[index]] = tonumber(kinds[index + 1])
  end
  return { stats = stats }
end

function ops.dead_letters(op)
  local reply, bytes, from = { next_due = cjson.null }, 0, '[' .. dead_place(op.after_kind, op.after_number + 1)
  for _, entry in ipairs(redis.call('ZRANGEBYLEX', dead_key, from, '+', 'LIMIT', 0, op.count)) do
    local id = string.sub(entry, string.find(entry, '\0', 1, true) + #dead_place('', 0))
    local job = find(id)
    if job and bytes <= rules.most_listed_bytes then bytes = bytes + show(reply, id, job) end
  end
  return { jobs = reply }
end

function ops.resend(op)
  local job = find(op.id)
  if not job or job.state ~= 'dead' then return 'missing' end
  job.attempts, job.lost_leases, job.expires, job.errors = 0, 0, nil, nil
  requeue(op.id, job, 0)
  return 'done'
end

function ops.purge(op)
  local job = find(op.id)
  if not job or job.state ~= 'dead' then return 'missing' end
  delete(op.id, job)
  return 'done'
end

sweep()
local replies = {}
for index, op in ipairs(batch.ops) do replies[index] = ops[op.op](op) end
-- Noted seldom, so that a batch which only reads seldom has to be synced to the disk.
if counts.processing > 0 and now - counts.seen > SILENCE / 4 then counts.seen = now end
local packed = cmsgpack.pack(counts)
if packed ~= stored_counts then redis.call('SET', counts_key, packed) end
if batch.is_news then redis.call('XADD', news_key, 'MAXLEN', 1, '*', 'at', now) end
return cjson.encode(replies)

-- One round trip of one process: it reports what it has used, renews what it holds, and asks for
-- more. `wire.rs` describes the request and the reply. Times are milliseconds on this server's clock.
--
-- A limit's free room is its size, less what is spent, less what every process holds.

---@class Ask
---@field kind 'bucket'|'window'|'slots'|'purse'
---@field size number
---@field limit number
---@field period number
---@field daily number
---@field holder number
---@field used number
---@field confirmed number
---@field used_ago number
---@field refund number
---@field refund_ago number
---@field spare number
---@field busy number
---@field need number
---@field extra number
---@field heard {all: number, today: number}
---@field heard_ago number

---@alias Holder {held: number, used: number, need: number, since: number, seen: number}

---@class State
---@field spent number
---@field at number
---@field today number
---@field born number
---@field restored {all: number, today: number}
---@field holders table<string, Holder>

---@class Meter
---@field add fun(time: number, amount: number)
---@field spent fun(): number
---@field room? fun(): number
---@field give_back? fun(time: number, amount: number)
---@field wait? fun(excess: number): number
---@field life? number How long its state matters, if not for ever.

local members_key, pauses_key, news_key, common_key = KEYS[1], KEYS[2], KEYS[3], KEYS[4]
local request = cjson.decode(ARGV[1])
local clock = redis.call('TIME')
local now = clock[1] * 1000 + clock[2] / 1000
local DAY = 86400000
-- How long a silent holder's count is kept, so that a report which it repeats counts once.
local MEMORY = 600000
-- Bounds a window's log, by rounding times up to this part of its period.
local WINDOW_ENTRIES = 4096
-- Reports take unequal times to arrive, so a refund looks this much further back for its call.
local REFUND_MARGIN = 100
local has_news = false

---@param number number
---@return string
local function whole(number)
  return string.format('%.0f', math.ceil(number))
end

---@type table<string, fun(state: State, ask: Ask, log: string): Meter>
local meters = {}

function meters.bucket(state, ask)
  local rate = math.max(ask.limit, 1) / ask.period
  local function level(time)
    return math.max(0, state.spent - math.max(0, time - state.at) * rate)
  end
  return {
    add = function(time, amount)
      state.spent = math.min(level(time) + amount, 2 * ask.size)
      state.at = math.max(state.at, time)
    end,
    spent = function() return level(now) end,
    give_back = function(_, amount) state.spent = math.max(0, state.spent - amount) end,
    wait = function(excess) return excess / rate end,
    life = 2 * ask.size / rate,
  }
end

function meters.window(state, ask, log)
  local step = math.ceil(ask.period / WINDOW_ENTRIES)
  ---@param entry string
  ---@return number time, number amount
  local function read(entry)
    local time, amount = string.match(entry, '(%d+):(%d+)')
    return tonumber(time) or 0, tonumber(amount) or 0
  end
  local function change(time, from, to)
    redis.call('ZREM', log, whole(time) .. ':' .. whole(from))
    if to > 0 then
      redis.call('ZADD', log, time, whole(time) .. ':' .. whole(to))
      redis.call('PEXPIRE', log, whole(ask.period + step + MEMORY))
    end
    state.spent = state.spent - from + to
  end

  for _, entry in ipairs(redis.call('ZRANGEBYSCORE', log, '-inf', now - ask.period)) do
    local time, amount = read(entry)
    change(time, amount, 0)
  end
  -- Either key may have been lost without the other.
  if state.spent == 0 then
    redis.call('DEL', log)
  elseif redis.call('EXISTS', log) == 0 then
    state.spent = 0
  end
  return {
    add = function(time, amount)
      if time <= now - ask.period then return end
      time = math.ceil(time / step) * step
      local _, before = read(redis.call('ZRANGEBYSCORE', log, time, time)[1] or '0:0')
      change(time, before, before + math.min(math.ceil(amount), ask.size))
    end,
    spent = function() return state.spent end,
    give_back = function(charged_at, left)
      if charged_at - REFUND_MARGIN <= now - ask.period then return end
      for _, entry in ipairs(redis.call('ZRANGEBYSCORE', log, charged_at - REFUND_MARGIN, '+inf', 'LIMIT', 0, 256)) do
        local time, amount = read(entry)
        change(time, amount, math.max(0, amount - left))
        left = left - amount
        if left <= 0 then break end
      end
    end,
    wait = function(excess)
      for _, entry in ipairs(redis.call('ZRANGE', log, 0, whole(math.min(excess, WINDOW_ENTRIES)))) do
        local time, amount = read(entry)
        excess = excess - amount
        if excess <= 0 then return time + ask.period - now end
      end
      return ask.period
    end,
    life = ask.period + step,
  }
end

function meters.slots()
  return { add = function() end, spent = function() return 0 end, life = 0 }
end

function meters.purse(state, ask)
  if math.floor(now / DAY) ~= math.floor(state.at / DAY) then
    state.today = 0
  end
  state.at = now
  return {
    add = function(_, amount)
      state.spent, state.today = math.max(0, state.spent + amount), math.max(0, state.today + amount)
    end,
    spent = function() return state.spent end,
    room = function() return math.min(ask.size - state.spent, ask.daily - state.today) end,
  }
end

---Adds up the other holders. What a silent one held may have been used, so it counts as spent.
---@param state State
---@param meter Meter
---@param me Holder
---@return number held, number needed, number needed_before_me
local function survey(state, meter, me)
  local held, needed, ahead = 0, 0, 0
  for name, other in pairs(state.holders) do
    if other ~= me then
      if other.seen + request.lease < now and other.held + other.need > 0 then
        meter.add(other.seen + request.lease, other.held)
        other.used, other.held, other.need = other.used + other.held, 0, 0
      elseif other.seen + MEMORY < now then
        state.holders[name] = nil
      end
      held, needed = held + other.held, needed + other.need
      ahead = ahead + (other.since <= me.since and other.need or 0)
    end
  end
  return held, needed, ahead
end

---Puts back what a holder had heard before the keys were lost, beyond what others have put back.
---@param state State
---@param meter Meter
---@param ask Ask
local function restore(state, meter, ask)
  local heard_at, restored = now - ask.heard_ago, state.restored
  if heard_at >= state.born or ask.heard_ago > (meter.life or math.huge) then return end
  local today = state.today
  if ask.heard.all > restored.all then
    meter.add(heard_at, ask.heard.all - restored.all)
    restored.all = ask.heard.all
  end
  local is_todays = now % DAY > ask.heard_ago + request.lease
  state.today = today + (is_todays and math.max(0, ask.heard.today - restored.today) or 0)
  restored.today = restored.today + state.today - today
end

---@param ask Ask
---@param key string
---@param log string
---@param members number
---@return table
local function serve(ask, key, log, members)
  local stored = redis.call('GET', key)
  ---@type State
  local state = stored and cmsgpack.unpack(stored)
    or { spent = 0, at = 0, today = 0, born = now, restored = { all = 0, today = 0 }, holders = {} }
  local meter, is_money = meters[ask.kind](state, ask, log), ask.kind == 'purse'
  restore(state, meter, ask)

  local me = state.holders[whole(ask.holder)] or { held = 0, used = ask.confirmed, need = 0, since = now, seen = now }
  state.holders[whole(ask.holder)] = me
  -- Below zero if it was taken for dead. Only money does not come back by itself.
  local used = ask.used - me.used
  if used > 0 or is_money then meter.add(now - ask.used_ago, used) end
  if ask.refund > 0 and meter.give_back then meter.give_back(now - ask.refund_ago, ask.refund) end
  local frees_some = ask.refund > 0 or ask.spare + ask.busy + used < me.held or ask.need < me.need

  me.since = me.need > 0 and me.since or now
  local held, needed, ahead = survey(state, meter, me)
  local free = (meter.room and meter.room() or ask.size - meter.spent()) - held - ask.spare - ask.busy
  local granted, wait = 0, nil
  if ask.need > 0 and ask.need + ahead > free then
    wait = meter.wait and meter.wait(ask.need + ahead - free)
  else
    local most_spare = math.floor((free - ask.need - needed + ask.spare) / (2 * members))
    granted = ask.need + math.max(0, math.min(ask.extra, most_spare - ask.spare))
  end
  me.held, me.used, me.seen = ask.spare + ask.busy + granted, ask.used, now
  me.need = granted > 0 and 0 or ask.need
  has_news = has_news or (frees_some and needed > 0)

  if meter.life then
    redis.call('SET', key, cmsgpack.pack(state), 'PX', whole(math.min(meter.life, 36500 * DAY) + MEMORY))
  else
    redis.call('SET', key, cmsgpack.pack(state))
  end
  local spent = { all = meter.spent(), today = state.today }
  return { granted = granted, wait = wait, is_contended = needed > 0, spent = spent }
end

---@return number
local function count_members()
  redis.call('ZREMRANGEBYSCORE', members_key, '-inf', now)
  redis.call('ZADD', members_key, request.is_leaving and 0 or now + request.lease, request.member)
  return redis.call('ZCARD', members_key)
end

---@param reply table
local function trade_pauses(reply)
  for _, pause in ipairs(request.pauses) do
    if redis.call('ZADD', pauses_key, 'GT', 'CH', now + pause[2], pause[1]) > 0 then
      redis.call('HSET', common_key, 'pauses', clock[1] .. '.' .. clock[2])
      has_news = true
    end
  end
  reply.pauses_heard = redis.call('HGET', common_key, 'pauses') or ''
  if reply.pauses_heard == request.pauses_heard then return end
  redis.call('ZREMRANGEBYSCORE', pauses_key, '-inf', now)
  local longest = redis.call('ZREVRANGE', pauses_key, 0, 999, 'WITHSCORES')
  for index = 1, #longest, 2 do
    reply.pauses = reply.pauses or {}
    table.insert(reply.pauses, { longest[index], longest[index + 1] - now })
  end
end

-- An empty table would be written as an object, so lists are made when they get their first item.
redis.call('HSETNX', common_key, 'epoch', clock[1] .. '.' .. clock[2])
local reply = { members = count_members(), epoch = redis.call('HGET', common_key, 'epoch') }
trade_pauses(reply)
for index, ask in ipairs(request.asks) do
  reply.grants = reply.grants or {}
  reply.grants[index] = serve(ask, KEYS[3 + 2 * index], KEYS[4 + 2 * index], reply.members)
end
for index, budget in ipairs(request.budgets) do
  local stored = redis.call('HGET', common_key, 'budget:' .. budget.name)
  local pool = math.max(0, math.min(budget.most, stored and stored + budget.change or budget.balance))
  if pool ~= tonumber(stored) then redis.call('HSET', common_key, 'budget:' .. budget.name, pool) end
  reply.budgets = reply.budgets or {}
  reply.budgets[index] = pool / reply.members
end
if has_news then redis.call('XADD', news_key, 'MAXLEN', 1, '*', 'from', request.member) end
return cjson.encode(reply)

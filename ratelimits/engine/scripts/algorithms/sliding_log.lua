-- Exact to the millisecond. A sorted set has a member for each millisecond with a charge, scored by
-- the running total.
--
-- Record: the units in the set, the running total before its first member, a time that no member
-- is earlier than, and dates (dates.lua), since the set is out of reach once the limit is replaced.

local RECORD = '<HI6ddI6'
local SIZE = 30

local sorted_set = use('sorted_set')

local function pack(expiry, held, gone, began, dated)
  return struct.pack(RECORD, SIZE + #dated, expiry, held, gone, began) .. dated
end

-- The time and the running total of the member at this rank, if there is one.
local function member(set, rank)
  local found = redis.call('ZRANGE', set, rank, rank, 'WITHSCORES')
  if found[1] then return tonumber(found[1]), tonumber(found[2]) end
end

-- The running total of the last member that is no later than `cutoff`, found by galloping.
local function total_until(set, cutoff)
  local passed, step, growth, total = 0, 1, 2, nil
  while step >= 1 do
    local time, score = member(set, passed + step - 1)
    if time and time <= cutoff then passed, total = passed + step, score else growth = 0.5 end
    step = step * growth
  end
  return total
end

local function count(stored, at, now, units, room, max_wait, amount, period, row)
  local size, expiry, held, gone, began = struct.unpack(RECORD, stored, at)
  local fresh, set, grace = expiry <= now, sorted_set(row)
  local dated = string.sub(stored, at + SIZE, at + size - 1)
  if fresh then held, gone, began, dated = 0, 0, now, '' end
  local total, expired = gone + held, not fresh and total_until(set, now - period)
  gone = expired or gone

  local used, kept_from, wait, writes = total - gone, gone + 1, 0, nil
  if used > room then
    local last = redis.call('ZRANGEBYSCORE', set, total - room, '+inf', 'LIMIT', 0, 1)[1]
    wait = (last and last + period or expiry) - now
  end
  if wait <= max_wait and units > 0 then
    writes = {fresh and {'DEL', set} or expired and {'ZREMRANGEBYSCORE', set, '-inf', gone} or nil}
    if gone > 2^52 then  -- keep totals where doubles are exact
      local kept = redis.call('ZRANGEBYSCORE', set, gone + 1, '+inf', 'WITHSCORES')
      for i = 1, #kept, 2 do table.insert(writes, {'ZADD', set, kept[i + 1] - gone, kept[i]}) end
      total, gone = total - gone, 0
    end
    expiry, total = math.max(expiry, now + period), total + units
    dated = use('add_date')(dated, expiry - period, units, period, 0)
    table.insert(writes, {'ZADD', set, total, string.format('%d', expiry - period)})
    table.insert(writes, {'PEXPIRE', set, string.format('%d', expiry - now + grace)})
  end
  local reset = total > gone and expiry - now or 0
  local record = pack(expiry, total - gone, gone, began, dated)
  local more = writes and {writes = writes}
  if wait > 0 or total - gone >= amount then
    local first = used > 0 and redis.call('ZRANGEBYSCORE', set, kept_from, '+inf', 'LIMIT', 0, 1)[1]
    more = {writes = writes, frees = (first and first + period or expiry) - now}
  end
  return used, wait, reset, record, expiry, size, more
end

if only_count then return count end

local dates = use('dates')

local function amend(record, counter, now, units, when)
  local _, expiry, held, gone, began = struct.unpack(RECORD, record)
  local period, set, grace = counter.period, sorted_set(counter.row)
  when = when > 0 and math.min(when, now) or units < 0 and expiry - period or now
  if when + period <= now or (expiry <= now and units < 0) then return record end
  local dated = string.sub(record, SIZE + 1)
  if expiry <= now then
    held, gone, began, dated = 0, 0, now, ''
    redis.call('DEL', set)
  end

  local later = {}
  local time, total = member(set, -1)
  while time and time > when do
    later[#later + 1] = {time = time, total = total}
    time, total = member(set, -1 - #later)
  end
  total = total or gone
  local before = time == when and (select(2, member(set, -2 - #later)) or gone) or total
  units = math.max(units, before - total)
  if units == 0 then return record end

  local name = string.format('%d', when)
  if total + units > before then
    redis.call('ZADD', set, total + units, name)
  else
    redis.call('ZREM', set, name)
  end
  for _, one in ipairs(later) do
    redis.call('ZADD', set, one.total + units, string.format('%d', one.time))
  end
  expiry = math.max(expiry, when + period)
  redis.call('PEXPIRE', set, string.format('%d', expiry - now + grace))
  dated = dates.amend(dated, when, units, period, 0)
  return pack(expiry, held + units, gone, math.min(began, when), dated)
end

local function history(record, period)
  local _, expiry, held, _, began = struct.unpack(RECORD, record)
  local last = expiry - period
  local earliest = math.max(last - period + 1, began)
  return dates.history(string.sub(record, SIZE + 1), held, last), expiry, earliest
end

local function newest(_, counter)
  return member(sorted_set(counter.row), -1) or 0
end

-- For a set that is there already. Its units are dated with the last of them.
local function record(expiry, held, gone, period)
  return pack(expiry, held, gone, 0, dates.of({{time = expiry - period, units = held}}, period))
end

return {count = count, amend = amend, history = history, newest = newest, record = record}

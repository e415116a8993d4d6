-- Slots. A sorted set has a member for each, named by the call's token and scored by when it
-- lapses. There is no record. Nobody knows when a slot will be freed, so the wait is a nominal
-- second.

local sorted_set = use('sorted_set')

-- With no units, it renews the slot if that is still held. Times go to Redis as text, since it is
-- slow to format a number.
local function count(_, _, now, units, room, max_wait, _, lifetime, row)
  local set, grace, slot = sorted_set(row)
  local used = redis.call('ZCOUNT', set, string.format('%d', now + 1), '+inf')
  local wait, more = used > room and 1000 or 0, nil
  if wait <= max_wait and (units > 0 or redis.call('ZSCORE', set, slot)) then
    local longest = used > 0 and redis.call('ZRANGE', set, -1, -1, 'WITHSCORES')[2] - now or 0
    more = {writes = {
      {'ZADD', set, string.format('%d', now + lifetime), slot},
      {'PEXPIRE', set, string.format('%d', math.max(longest, lifetime) + grace)},
      {'ZREMRANGEBYSCORE', set, '-inf', string.format('%d', now)},
    }}
  end
  return used, wait, 1000, '', 0, 0, more
end

if only_count then return count end

local function amend(record, counter, _, units)
  local set, _, slot = sorted_set(counter.row)
  if units < 0 then redis.call('ZREM', set, slot) end
  return record
end

return {count = count, amend = amend}

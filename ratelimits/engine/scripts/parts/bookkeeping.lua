-- Stands in for an algorithm's `count` in the modes that never refuse: charges after the fact,
-- refunds, renewals, restores and resets.

local read_counter, read_call = use('arguments')

-- A bucket does not care when a charge was made.
local function drains(counter)
  return counter.kind == TOKEN_BUCKET or counter.kind == LEAKY_BUCKET
end

local function used_in(operations, record, counter, now)
  local amount, period = counter.amount, counter.period
  return (operations.count(record, 1, now, 0, FOREVER, -1, amount, period, counter.row))
end

local function lower(operations, record, counter, now, target)
  local used = used_in(operations, record, counter, now)
  while used > target do
    local newest = operations.newest(record, counter)
    record = operations.amend(record, counter, now, target - used, newest)
    local left = used_in(operations, record, counter, now)
    if left == used then break end
    used = left
  end
  return record
end

-- `moves` are the record's, if it has taken over from another (moves.lua). With `refunds_newest`,
-- what a sliding record does not have of a refund comes off its newest units.
local function count(
  moves, stored, at, now, units, room, max_wait, amount, period, row, _, refunds_newest)
  local call, counter = read_call(), read_counter(row)
  local operations = algorithm(counter.kind)
  local dated = call.since > 0 and not drains(counter) and counter.kind ~= CONCURRENCY
  if max_wait < 0 or (call.mode < RESTORE and units >= 0 and not dated) then
    return operations.count(stored, at, now, units, room, max_wait, amount, period, row)
  end

  local size = struct.unpack(RECORD_HEAD, stored, at)
  local record = string.sub(stored, at, at + size - 1)
  if call.afresh then
    record = BLANK
    if counter.set then redis.call('DEL', counter.set) end
  end
  local raised, had = 0, refunds_newest and used_in(operations, record, counter, now)
  if call.mode == RESTORE then
    record, raised = use('restore')(record, counter, now)
  elseif call.mode == RESET then  -- as if it had taken over nothing, so that it does not later
    moves = period >= DAY and use('moves').pack({}, nil, now, now + period) or nil
  else
    record, moves =
      use('moves').amend(operations.amend, moves, record, counter, now, units, call.since)
  end
  if refunds_newest and units < 0 then
    record = lower(operations, record, counter, now, math.max(had + units, 0))
  end
  local used, _, reset, amended, expiry, _, more =
    operations.count(record, 1, now, 0, FOREVER, -1, amount, period, row)
  more = more or {}
  more.moves, more.raised = moves, raised
  if call.mode >= RESTORE and record == BLANK then amended, expiry = BLANK, 0 end
  return used - units, 0, reset, amended, expiry, size, more
end

return function(moves)
  return function(...) return count(moves, ...) end
end

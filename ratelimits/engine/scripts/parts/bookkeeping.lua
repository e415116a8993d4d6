-- Stands in for an algorithm's `count` in the modes that never refuse: charges after the fact,
-- refunds, renewals, restores and resets.

local read_counter, read_call = use('arguments')

-- A bucket does not care when a charge was made.
local function drains(counter)
  return counter.kind == TOKEN_BUCKET or counter.kind == LEAKY_BUCKET
end

local function lower(operations, record, counter, now, target)
  local look = use('look')(counter)
  local used = look(record, now)
  while used > target do
    local newest = operations.newest(record, counter)
    record = operations.amend(record, counter, now, target - used, newest)
    local left = look(record, now)
    if left == used then break end
    used = left
  end
  return record
end

-- `moves` are the record's, if it has taken over from another (moves.lua). With `refunds_newest`,
-- or no time, what a sliding record does not have of a refund comes off its newest units.
local function count(
  moves, stored, at, now, units, room, max_wait, amount, period, row, _, refunds_newest)
  local call, counter = read_call(), read_counter(row)
  local operations = algorithm(counter.kind)
  local is_earlier = call.since > 0 and not drains(counter) and counter.kind ~= CONCURRENCY
  if max_wait < 0 or (call.mode < RESTORE and units >= 0 and not is_earlier) then
    return operations.count(stored, at, now, units, room, max_wait, amount, period, row)
  end

  local size = struct.unpack(RECORD_HEAD, stored, at)
  local record = string.sub(stored, at, at + size - 1)
  if call.afresh then
    record = BLANK
    if counter.set then redis.call('DEL', counter.set) end
  end
  refunds_newest = refunds_newest or (call.since == 0 and operations.newest)
  local look, raised = use('look')(counter), 0
  local is_measured = units < 0 and (refunds_newest or period >= DAY)
  local should_be = is_measured and look(record, now) + units or FOREVER
  if call.mode == RESTORE then
    record, raised = use('restore')(record, counter, now)
  elseif call.mode == RESET then  -- as if it had taken over nothing, so that it does not later
    moves = period >= DAY and use('moves').pack({}, nil, now, now + period) or nil
  else
    record, moves =
      use('moves').amend(operations.amend, moves, record, counter, now, units, call.since)
  end
  if refunds_newest and units < 0 then
    record = lower(operations, record, counter, now, math.max(should_be, 0))
  end
  local used, _, reset, amended, expiry, _, more = look(record, now)
  more = more or {}
  more.moves, more.raised = moves, raised
  if used > should_be then more.kept = used - should_be end
  -- Or a limit that has replaced it already would take over only what has not drained since.
  if call.mode == RESTORE and drains(counter) then amended = record end
  if call.mode >= RESTORE and record == BLANK then amended, expiry = BLANK, 0 end
  return used - units, 0, reset, amended, expiry, size, more
end

return function(moves)
  return function(...) return count(moves, ...) end
end

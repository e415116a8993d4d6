-- Stands in for an algorithm's `count` in the modes that never refuse: charges after the fact,
-- refunds, renewals, restores and resets.

local read_counter, read_call = use('arguments')

-- A bucket does not care when a charge was made.
local function drains(counter)
  return counter.kind == TOKEN_BUCKET or counter.kind == LEAKY_BUCKET
end

local function restore(record, counter, call, now)
  local operations = algorithm(counter.kind)
  local used, _, _, _, _, _, more =
    operations.count(record, 1, now, 0, FOREVER, -1, counter.amount, counter.period, counter.row)
  local short = call.cost - used + (more and more.withheld or 0)
  -- It has forgotten that its window is short.
  local forgot = call.token > 0 and counter.amount > 0 and not (more and more.withheld)
  if short <= 0 and not forgot then return record end
  if drains(counter) then
    local raised = operations.amend(record, counter, now, short, 0)
    -- It was lost, and not emptied, so an estimate that is restored can still be given back.
    return operations.redate(raised, used == 0 and call.since > 0 and call.since or nil, 0)
  elseif counter.kind == SLIDING_WINDOW or counter.kind == SLIDING_LOG then
    local ends = math.max(call.since + counter.period - 1, now)
    local newer = operations.count(record, 1, ends, 0, FOREVER, -1, 0, counter.period, counter.row)
    short = math.min(short, call.times - newer)
    return short > 0 and operations.amend(record, counter, now, short, call.since) or record
  elseif counter.kind ~= FIXED_WINDOW then
    return operations.amend(record, counter, now, short, call.since)
  end
  if call.since <= now then return record end
  local share = forgot and (call.token - 0.5) / counter.amount  -- `count` rounds it up
  record = operations.amend(record, counter, now, 0, 0, call.since, share)
  if short <= 0 then return record end
  local dated = operations.amend(record, counter, now, short, math.max(call.times, 1))
  if dated ~= record then return dated end
  return operations.amend(record, counter, now, short, call.times, call.since)  -- from before its start
end

return function(stored, at, now, units, room, max_wait, amount, period, row)
  local call, counter = read_call(), read_counter(row)
  local operations = algorithm(counter.kind)
  local dated = call.since > 0 and not drains(counter) and counter.kind ~= CONCURRENCY
  if max_wait < 0 or (call.mode < RESTORE and units >= 0 and not dated) then
    return operations.count(stored, at, now, units, room, max_wait, amount, period, row)
  end

  local size = struct.unpack(RECORD_HEAD, stored, at)
  local record = string.sub(stored, at, at + size - 1)
  if call.mode == RESET then
    record = BLANK
    if counter.set then redis.call('DEL', counter.set) end
  elseif call.mode == RESTORE then
    record = restore(record, counter, call, now)
  else
    record = operations.amend(record, counter, now, units, call.since)
  end
  local used, _, reset, amended, expiry, _, more =
    operations.count(record, 1, now, 0, FOREVER, -1, amount, period, row)
  if call.mode == RESET then amended, expiry = BLANK, 0 end
  return used - units, 0, reset, amended, expiry, size, more
end

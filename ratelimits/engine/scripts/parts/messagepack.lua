-- Reads the earlier form of a key, a MessagePack map: 0 -> a Unix second, and counter id ->
-- {kind, expiry in ms after that second, units, ...}. Each record waits under its id, with no kind,
-- until a counter with that id says what its period is.
--
--   bucket          level, drained part of the next unit, ms from the write to the expiry
--   fixed window    count
--   sliding window  count, span, older count, gap, older span: two runs of evenly spread units
--   sliding log     units in the set, running total before its first member

local WAITING = '<HI6Bddddd'
local WAITING_SIZE = 49

local function entries(stored)
  local records, found = cmsgpack.unpack(stored), {}
  for id, old in pairs(records) do
    if id ~= 0 then
      local record = struct.pack(WAITING, WAITING_SIZE, records[0] * 1000 + old[2], old[1] % 8,
        old[3], old[4] or 0, old[5] or 0, old[6] or 0, old[7] or 0)
      found[#found + 1] =
        {name = id * KINDS, id = id, family = 0, period = 0, retired = 0, record = record}
    end
  end
  return found
end

local function spread(history, units, last, span)
  local given = 0
  for part = 0, 60 do
    local due = units > 0 and 1 + math.floor((units - 1) * part / 60) or 0
    local time = last - math.floor(span * (60 - part) / 60)
    if due > given then table.insert(history, {time = time, units = due - given}) end
    given = due
  end
end

local function record(waiting, counter, now, replay)
  local _, expiry, kind, units, second, third, gap, older_span = struct.unpack(WAITING, waiting)
  local history, last = {}, expiry - counter.period
  if expiry <= now then
    return BLANK
  elseif kind == FIXED_WINDOW and counter.kind == kind then
    local _, starts = use('edges')(counter.row, counter.period, now)  -- its charges may be as old
    local window = algorithm(kind)
    return window.without_dates(window.amend(BLANK, counter, now, units, starts, expiry))
  elseif kind == SLIDING_LOG and counter.kind == kind then
    return algorithm(kind).record(expiry, units, second, counter.period)
  elseif kind == SLIDING_WINDOW then
    spread(history, third, last - second - gap, older_span)
    spread(history, units, last, second)
  else
    local time = kind == TOKEN_BUCKET and expiry - third or kind == SLIDING_LOG and last or now
    history[1] = {time = time, units = units}
  end
  local replayed, operations = replay(history, counter, now), algorithm(counter.kind)
  -- Nothing says when a bucket was last empty.
  return operations.redate and history[1] and operations.backdate(replayed) or replayed
end

return {entries = entries, record = record}

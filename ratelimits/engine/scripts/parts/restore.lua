-- Raises a record until it holds the charges that follow the call: see Restore in protocol.py.
-- Returns the record, and how many units it has gained.

local function read_charges()
  local charges = {}
  for at = CALL_SIZE + RESTORING_SIZE + 1, #ARGV[2], SPENT_SIZE do
    local time, units = struct.unpack(SPENT, ARGV[2], at)
    charges[#charges + 1] = {time = time, units = units}
  end
  return charges
end

local function units_since(history, time)
  local units = 0
  for _, charge in ipairs(history) do
    if charge.from >= time then units = units + charge.units end
  end
  return units
end

return function(record, counter, now)
  local operations, charges, period = algorithm(counter.kind), read_charges(), counter.period
  local ends, share, _, reserved, emptied, owed =
    struct.unpack(RESTORING, ARGV[2], CALL_SIZE + 1)

  local look = use('look')(counter)

  -- The units that count at that time, when they end, and any that a short window withholds.
  local function held(time)
    local used, _, reset, _, _, _, more = look(record, time)
    local withheld = more and more.withheld
    return used - (withheld or 0), reset, withheld
  end

  local function add(units, ...)
    record = operations.amend(record, counter, now, units, ...)
  end

  local function raise_bucket(used)
    local level = table.remove(charges)
    local left = level.units - math.max(now - level.time, 0) * counter.amount / period
    local short = math.ceil(left) - used
    if short <= 0 then return end
    local charged = level.time
    for _, kept in ipairs(used > 0 and operations.history(record, period) or {}) do
      charged = math.max(charged, kept.time)
    end
    if used == 0 then  -- as its last charge left it: whole units, less an odd part that has drained
      local whole, at = math.ceil(level.units), math.min(level.time, now)
      record = BLANK
      add(whole, math.max(at - math.floor((whole - level.units) * period / counter.amount), 1))
      record = select(4, look(record, at))
    else
      add(short, 0)
    end
    -- It was lost, and not emptied, so an estimate that is restored can still be given back.
    record = operations.redate(record, period, charges, charged, emptied)
  end

  -- Newest first, so that what it has kept is taken to be the newest.
  local function raise_sliding(used)
    local short, newer = -used, 0
    for _, charge in ipairs(charges) do
      if charge.time + period > now then short = short + charge.units end
    end
    for i = #charges, 1, -1 do
      local time = charges[i].time
      if short <= 0 or time + period <= now then return end
      newer = newer + charges[i].units
      local part = math.min(short, newer - (held(math.max(time + period - 1, now))))
      if part > 0 then add(part, time) end
      short = short - math.max(part, 0)
    end
  end

  -- Oldest first. Its own times may be later than the charges' by a slice, and a window's by two.
  local function fill_gaps(used)
    local older, late = 0, counter.kind == SLIDING_LOG and period / 60 or period / 30
    for _, charge in ipairs(charges) do
      if charge.time + period > now then
        older = older + charge.units
        local part = math.min(owed, older - used + held(charge.time + period + late))
        if part > 0 then
          add(part, charge.time)
          owed, used = owed - part, used + part
        end
      end
    end
  end

  local function raise_fixed(used, reset, has_withheld)
    if ends == 0 then ends = now + reset end
    local total, forgot = 0, share > 0 and not has_withheld
    for _, charge in ipairs(charges) do total = total + charge.units end
    if owed > 0 then total = used + owed end
    -- One that began later may be on another calendar, and would ignore the earlier refunds.
    local first = used > 0 and operations.first_charge(record) or 0
    local began_later = used == 0 and ends ~= now + reset or charges[1] and charges[1].time < first
    if ends <= now or (total <= used and not (forgot or began_later)) then return end
    local kept, so_far = operations.history(record), 0
    add(0, 0, ends, (forgot or ends ~= now + reset) and share)
    for _, charge in ipairs(charges) do
      so_far = so_far + charge.units
      -- What it has kept is taken to be the oldest, unless it is known to be from a later slice.
      local later = units_since(kept, charge.time + period / 60)
      local lacks = charge.time < first and charge.units or so_far - (used - later)
      local before, short = record, math.max(math.min(lacks, total - used), 0)
      add(short, charge.time)
      -- It is from before the window's start, so what that withholds would count it twice.
      if short > 0 and record == before then add(short, charge.time, ends, share) end
      used = used + short
    end
  end

  local used, reset, has_withheld = held(now)
  if counter.kind == FIXED_WINDOW then
    raise_fixed(used, reset, has_withheld)
  elseif owed > 0 then
    fill_gaps(used)
  elseif counter.kind == SLIDING_WINDOW or counter.kind == SLIDING_LOG then
    raise_sliding(used)
  elseif charges[1] and operations.redate then
    raise_bucket(used)
  elseif counter.kind == CREDIT then
    local short = -used
    for _, charge in ipairs(charges) do short = short + charge.units end
    if short > 0 then record = operations.restore(record, now, short, reserved) end
  end
  return record, held(now) - used
end

-- A count that starts again at each edge of the calendar, or each multiple of the period.
--
-- Record: the window's start and end, the count, the share of the amount that is withheld, the
-- time of the first charge, and dates (dates.lua).
--
-- A window keeps its end when the calendar changes. The next one is then short, and withholds the
-- share of its amount that the old window had covered.

local RECORD = '<HI6I6I6I6dI6'
local SIZE = 40
local MOST = 2^47

local function count(stored, at, now, units, room, max_wait, amount, period, row)
  local size, expiry, starts, ends, used, share, first = struct.unpack(RECORD, stored, at)
  local dated = string.sub(stored, at + SIZE, at + size - 1)
  if now >= ends then
    local covered, keep = ends, nil
    keep, starts, ends = use('edges')(row, period, now)
    share = math.max(covered - starts, 0) / (ends - starts)
    starts = math.max(starts, covered)
    expiry, used, dated = ends + keep, 0, ''
  end

  local withheld = share > 0 and math.ceil(amount * share) or 0
  local wait, after = used + withheld > room and ends - now or 0, used
  if wait <= max_wait and units > 0 then
    if used == 0 then first = now end
    after = used + units < MOST and used + units or MOST
    dated = use('add_date')(dated, now, units, period, ends)
  end
  local record = struct.pack(RECORD, SIZE + #dated, expiry, starts, ends, after, share, first)
  local more = share > 0 and {withheld = withheld} or nil
  return used + withheld, wait, ends - now, record .. dated, expiry, size, more
end

if only_count then return count end

local dates = use('dates')

local function pack(dated, ...)
  return struct.pack(RECORD, SIZE + #dated, ...) .. dated
end

-- With `new_ends`, the window takes that end and any `new_share`, and starts no later than `when`.
local function amend(record, counter, now, units, when, new_ends, new_share)
  record = select(4, count(record, 1, now, 0, FOREVER, -1, 0, counter.period, counter.row))
  local _, expiry, starts, ends, used, share, first = struct.unpack(RECORD, record)
  if units < 0 and when > 0 and when < first then return record end  -- it never had that charge
  when = when > 0 and math.min(when, now) or now
  if new_ends then
    share = new_share or new_ends == ends and share or 0
    expiry, starts, ends = new_ends + expiry - ends, math.min(starts, when), new_ends
  elseif when < starts then
    return record
  end
  if units >= 0 then first = math.min(used > 0 and first or when, when) end
  local dated = dates.amend(string.sub(record, SIZE + 1), when, units, counter.period, ends)
  return pack(dated, expiry, starts, ends, math.min(math.max(used + units, 0), MOST), share, first)
end

local function history(record)
  local _, _, _, ends, used, _, first = struct.unpack(RECORD, record)
  if used == 0 then return {}, ends, first end
  local dated = string.sub(record, SIZE + 1)
  local dated_from, units = dates.total(dated)
  local charges = dates.history(dated, math.min(units, used), ends - 1)
  if used > units then
    local time = math.max(dated_from or ends - 1, first)
    table.insert(charges, 1, {from = first, time = time, units = used - units, undated = true})
  end
  return charges, ends, first
end

-- For a count whose charges may be from any time since its first.
local function without_dates(record)
  local _, expiry, starts, ends, used, share, first = struct.unpack(RECORD, record)
  return pack('', expiry, starts, ends, used, share, first)
end

local function first_charge(record)
  return (select(7, struct.unpack(RECORD, record)))
end

-- From now on it takes the refund of any charge of its window, and not only of those that it has.
local function backdate(record)
  local _, expiry, starts, ends, used, share = struct.unpack(RECORD, record)
  return pack(string.sub(record, SIZE + 1), expiry, starts, ends, used, share, starts)
end

-- Others expire only once they are charged, but a look is enough to open a window.
local function is_unused(record)
  return first_charge(record) == 0
end

return {
  count = count, amend = amend, history = history, first_charge = first_charge,
  is_unused = is_unused, backdate = backdate, without_dates = without_dates,
}

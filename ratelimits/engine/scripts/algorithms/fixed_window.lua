-- A count that starts again at each edge of the calendar, or each multiple of the period.
--
-- Record: the window's start and end, the count, the share of the amount that is withheld, the
-- times of the first and last charges, and marks. The marks are the counts at the start of the last
-- charge's minute, hour and day, and of the one before each, so that a shorter limit can take over.
--
-- A window keeps its end when the calendar changes. The next one is then short, and withholds the
-- share of its amount that the old window had covered.

local RECORD = '<HI6I6I6ddI6I6c36'
local SIZE = 84
local MARKS = '<I6I6I6I6I6I6'
local MOST = 2^47

local function count(stored, at, now, units, room, max_wait, amount, period, row)
  local size, expiry, starts, ends, used, share, first, last, marks =
    struct.unpack(RECORD, stored, at)
  if now >= ends then
    local covered, keep = ends, nil
    keep, starts, ends = use('edges')(row, period, now)
    share = math.max(covered - starts, 0) / (ends - starts)
    starts = math.max(starts, covered)
    expiry, used, last, marks = ends + keep, 0, starts, string.rep('\0', 36)
  end

  local withheld = share > 0 and math.ceil(amount * share) or 0
  local wait, after = used + withheld > room and ends - now or 0, used
  if wait <= max_wait and units > 0 then
    if now - last > (now - ends) % MINUTE then
      local function move(previous, this, span)
        local passed = math.floor((now - ends) / span) - math.floor((last - ends) / span)
        if passed == 0 then return previous, this end
        return passed == 1 and this or used, used
      end
      local last_minute, minute, last_hour, hour, last_day, day = struct.unpack(MARKS, marks)
      last_minute, minute = move(last_minute, minute, MINUTE)
      last_hour, hour = move(last_hour, hour, HOUR)
      marks = struct.pack(MARKS, last_minute, minute, last_hour, hour, move(last_day, day, DAY))
    end
    if used == 0 then first = now end
    after, last = used + units < MOST and used + units or MOST, now > last and now or last
  end
  local record = struct.pack(RECORD, SIZE, expiry, starts, ends, after, share, first, last, marks)
  local more = share > 0 and {withheld = withheld} or nil
  return used + withheld, wait, ends - now, record, expiry, size, more
end

if only_count then return count end

-- Each mark, as the time before which that many units were spent.
local function read_marks(marks, last, ends)
  local counts, found = {struct.unpack(MARKS, marks)}, {}
  for i, span in ipairs({MINUTE, HOUR, DAY}) do
    local edge = last - (last - ends) % span
    found[2 * i - 1] = {time = edge - span, units = counts[2 * i - 1]}
    found[2 * i] = {time = edge, units = counts[2 * i]}
  end
  return found
end

-- With `new_ends`, the window takes that end and any `new_share`, and starts no later than `when`.
local function amend(record, counter, now, units, when, new_ends, new_share)
  record = select(4, count(record, 1, now, 0, FOREVER, -1, 0, counter.period, counter.row))
  local _, expiry, starts, ends, used, share, first, last, marks = struct.unpack(RECORD, record)
  if units < 0 and when > 0 and when < first then return record end  -- it never had that charge
  when = when > 0 and math.min(when, now) or now
  if new_ends then
    share = new_share or new_ends == ends and share or 0
    expiry, starts, ends = new_ends + expiry - ends, math.min(starts, when), new_ends
  elseif when < starts then
    return record
  elseif units > 0 and when >= last then
    return (select(4, count(record, 1, when, units, FOREVER, 0, 0)))
  end
  if units >= 0 then first = math.min(used > 0 and first or when, when) end
  used = math.min(math.max(used + units, 0), MOST)
  local counts = {}
  for i, mark in ipairs(read_marks(marks, last, ends)) do
    local moved = (new_ends or when < mark.time) and mark.time > starts and units or 0
    counts[i] = math.min(math.max(mark.units + moved, 0), used)
  end
  marks = struct.pack(MARKS, unpack(counts))
  return struct.pack(RECORD, SIZE, expiry, starts, ends, used, share, first, last, marks)
end

local function history(record)
  local _, _, from, ends, used, _, first, last, marks = struct.unpack(RECORD, record)
  local totals, charges, before = read_marks(marks, last, ends), {}, 0
  totals[#totals + 1] = {time = last + 1, units = used}
  table.sort(totals, function(a, b) return a.time < b.time end)
  for _, total in ipairs(totals) do
    if total.units > before then
      table.insert(charges, {time = total.time - 1, units = total.units - before, from = from})
      before = total.units
    end
    from = math.max(from, total.time)
  end
  return charges, ends, first
end

local function first_charge(record)
  return (select(7, struct.unpack(RECORD, record)))
end

-- From now on it takes the refund of any charge of its window, and not only of those that it has.
local function backdate(record)
  local fields = {struct.unpack(RECORD, record)}
  fields[7] = fields[3]
  return struct.pack(RECORD, unpack(fields, 1, 9))
end

-- Others expire only once they are charged, but a look is enough to open a window.
local function is_unused(record)
  return first_charge(record) == 0
end

return {
  count = count, amend = amend, history = history, first_charge = first_charge,
  is_unused = is_unused, backdate = backdate,
}

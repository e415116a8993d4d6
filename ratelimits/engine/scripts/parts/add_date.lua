-- Returns a record's dates (dates.lua) with a charge added.
--
-- A slice is at most 1/60 of the period, or else a second, and one ends at each whole day from
-- `origin`. The last two minutes and the last two hours are kept apart too, for a short limit.

local MOST, WIDEST = 1099511627775, 16777215  -- what five bytes hold, and three
local RECENT = 8  -- dates that may have been kept apart so

-- Whether these seconds from the origin share a date, now that the `latest` has a charge.
local function together(earlier, later, latest, slices_a_day)
  local width = later >= latest - latest % 60 - 60 and 60
    or later >= latest - latest % 3600 - 3600 and 3600 or 86400
  return later - earlier <= later % width
    and math.floor(earlier * slices_a_day / 86400) == math.floor(later * slices_a_day / 86400)
end

-- The date at `at`, with a later one joined to it.
local function joined(dates, at, later, later_span, later_units)
  local first, span, units = struct.unpack(DATE, dates, at)
  span = math.min(math.max(span, (later - first) * DATE_STEPS + later_span), WIDEST)
  return struct.pack(DATE, first, span, math.min(units + later_units, MOST))
end

return function(dates, time, units, period, origin)
  local second, span = math.floor(time / 1000), math.ceil(time % 1000 / DATE_STEP)
  local zero, slices_a_day = math.floor(origin / 1000), math.ceil(60 * DAY / period)
  local before, latest = #dates + 1 - DATE_SIZE, second
  while before > 0 do
    local first = struct.unpack(DATE, dates, before)
    if first <= second then
      if not together(first - zero, second - zero, latest - zero, slices_a_day) then break end
      return string.sub(dates, 1, before - 1) .. joined(dates, before, second, span, units)
        .. string.sub(dates, before + DATE_SIZE)
    end
    before, latest = before - DATE_SIZE, math.max(latest, first)
  end

  local own, new = before + DATE_SIZE, struct.pack(DATE, second, span, math.min(units, MOST))
  dates = string.sub(dates, 1, own - 1) .. new .. string.sub(dates, own)
  local last = #dates + 1 - DATE_SIZE
  for at = last - DATE_SIZE, math.max(math.min(own, last - RECENT * DATE_SIZE), 1), -DATE_SIZE do
    local first = struct.unpack(DATE, dates, at)
    local later, later_span, later_units = struct.unpack(DATE, dates, at + DATE_SIZE)
    if together(first - zero, later - zero, latest - zero, slices_a_day) then
      dates = string.sub(dates, 1, at - 1) .. joined(dates, at, later, later_span, later_units)
        .. string.sub(dates, at + 2 * DATE_SIZE)
    end
  end

  -- A window can outlast its period, as a day of 25 hours does. One date that is older is kept.
  local oldest = (time - period * 1.05) / 1000
  while #dates > DATE_SIZE and struct.unpack(DATE, dates, DATE_SIZE + 1) < oldest do
    dates = string.sub(dates, DATE_SIZE + 1)
  end
  return dates
end

-- Returns a record's dates (dates.lua) with a charge added.
--
-- A slice is at most 1/60 of the period, or else a second, and one ends at each whole day from
-- `origin`. Of the slices that are older than a calendar's window can be, only the newest is kept.

local MOST = 1099511627775  -- what five bytes hold

return function(dates, time, units, period, origin)
  local second, hundredth = math.floor(time / 1000), math.ceil(time / 10)
  local in_a_day = math.ceil(60 * DAY / period)
  local slice, after = math.floor((second - origin / 1000) * in_a_day / 86400), #dates + 1
  while after > 1 do
    local first, span, had = struct.unpack(DATE, dates, after - DATE_SIZE)
    local its_slice = math.floor((first - origin / 1000) * in_a_day / 86400)
    if its_slice == slice then
      local from, to = math.min(first, second), math.max(first * 100 + span, hundredth)
      local joined = struct.pack(DATE, from, to - from * 100, math.min(had + units, MOST))
      return string.sub(dates, 1, after - DATE_SIZE - 1) .. joined .. string.sub(dates, after)
    end
    if its_slice < slice then break end
    after = after - DATE_SIZE
  end
  local new = struct.pack(DATE, second, hundredth - second * 100, math.min(units, MOST))
  dates = string.sub(dates, 1, after - 1) .. new .. string.sub(dates, after)
  local oldest = (time - period * 1.05) / 1000  -- a day can have 25 hours
  while #dates > DATE_SIZE and struct.unpack(DATE, dates, DATE_SIZE + 1) < oldest do
    dates = string.sub(dates, DATE_SIZE + 1)
  end
  return dates
end

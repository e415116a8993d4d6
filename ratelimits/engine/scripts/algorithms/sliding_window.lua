-- Never more than the amount in any period. Charges within 1/60 of a period share a slice, which
-- counts until a period after its last charge. So there are at most 61 slices, whatever the amount.
-- An amount of up to 60 has room for a slice for each charge, and is exact to the millisecond.
--
-- Record: the total, the open slice (its units, and the time from its first charge to its last),
-- and the oldest slice (when it frees, and its own such time, out of WIDEST). The open one frees
-- at the record's expiry. The closed slices follow, oldest first (slices.lua), and a usual call
-- neither reads nor copies them.

local RECORD = '<HI6I6I5I4I6I2'
local SIZE = 31
local SLICE_SIZE = 9
local WIDEST = 65535  -- 1/60 of the period
local MOST = 1099511627775  -- in one slice: what five bytes hold, which is more than any amount

local function count(stored, at, now, units, room, max_wait, amount, period, _, in_place)
  local size, expiry, used, open, span, oldest, oldest_span, first =
    struct.unpack(RECORD, stored, at)
  local from, to = first, at + size
  if expiry <= now then used, open, from = 0, 0, to end
  local read_slice = from < to and (oldest <= now or used > room) and use('slices')
  while from < to and oldest <= now do
    used, from = used - select(2, read_slice(stored, from, expiry, period)), from + SLICE_SIZE
    oldest = from < to and read_slice(stored, from, expiry, period) or 0
    oldest_span = WIDEST
  end

  local wait, excess, next_slice = 0, used - room, from
  while excess > 0 do
    local frees, freed = expiry, FOREVER
    if next_slice < to then frees, freed = read_slice(stored, next_slice, expiry, period) end
    wait, excess, next_slice = frees - now, excess - freed, next_slice + SLICE_SIZE
  end

  local total, closed = used, ''
  if wait <= max_wait and units > 0 then
    local frees = now + period > expiry and now + period or expiry
    local width = amount <= 60 and used < amount and 1 or period / 60 - (period > 4e9 and 8 or 0)
    if open > 0 and span + frees - expiry >= width then
      local read, pack = use('slices')
      closed, open = pack(expiry, open, period), 0
      if from == to then
        oldest = read(closed, 1, frees, period)
        oldest_span = math.min(math.ceil((span + oldest - expiry) * 60 * WIDEST / period), WIDEST)
      end
    end
    span = open > 0 and span + frees - expiry or 0
    if open + units > MOST then units = MOST - open end
    expiry, total, open = frees, used + units, open + units
  end

  local length = SIZE + to - from + #closed
  local record = struct.pack(RECORD, length, expiry, total, open, span, oldest, oldest_span)
  if in_place and from == first and closed == '' then
    size = SIZE
  else
    record = record .. string.sub(stored, from, to - 1) .. closed
    if #record > SIZE + 60 * SLICE_SIZE then
      record = algorithm(SLIDING_WINDOW).thin(record, period)
    end
  end
  local more = (wait > 0 or total >= amount) and {frees = (total > open and oldest or expiry) - now}
  return used, wait, total > 0 and expiry - now or 0, record, expiry, size, more
end

if only_count then return count end

local read_slice, pack_slice = use('slices')

-- The slices as {frees, units, opened}, oldest first. `opened` is when the first charge frees.
local function unpack_slices(record, period)
  local size, expiry, _, open, span, _, oldest_span = struct.unpack(RECORD, record)
  local slices = {}
  if open == 0 then return slices end
  for at = SIZE + 1, size, SLICE_SIZE do
    local frees, units = read_slice(record, at, expiry, period)
    local width = math.ceil(period / 60 * (#slices == 0 and oldest_span / WIDEST or 1))
    slices[#slices + 1] = {frees = frees, units = units, opened = frees - width}
  end
  slices[#slices + 1] = {frees = expiry, units = open, opened = expiry - span}
  return slices
end

local function pack_slices(slices, period)
  local packed, total, open, opened = '', 0, nil, nil
  for _, slice in ipairs(slices) do
    if slice.units > 0 then
      if open then packed = packed .. pack_slice(open.frees, open.units, period) end
      slice.units = math.min(slice.units, MOST)
      total, open, opened = total + slice.units, slice, opened or slice.opened
    end
  end
  if not open then return BLANK end
  local oldest = #packed > 0 and read_slice(packed, 1, open.frees, period) or 0
  local span = open.frees - open.opened
  local oldest_span =
    math.min(math.ceil(math.max(oldest - opened, 0) * 60 * WIDEST / period), WIDEST)
  local head =
    struct.pack(RECORD, SIZE + #packed, open.frees, total, open.units, span, oldest, oldest_span)
  return head .. packed
end

-- Charges put into the past, or a small amount that is raised, may leave a slice too many.
-- Join the closest two.
local function thin(record, period)
  local slices, closest = unpack_slices(record, period), 1
  if #slices <= 61 then return record end
  local function gap(i) return slices[i + 1].frees - slices[i].frees end
  for i = 2, #slices - 1 do
    if gap(i) < gap(closest) then closest = i end
  end
  local earlier = table.remove(slices, closest)
  slices[closest].units = slices[closest].units + earlier.units
  slices[closest].opened = earlier.opened
  return pack_slices(slices, period)
end

local function amend(record, counter, now, units, when)
  local period, time = counter.period, when > 0 and math.min(when, now) or now
  local frees = time + period
  if frees <= now then return record end
  if units > 0 and frees >= select(2, struct.unpack(RECORD, record)) then
    return (select(4, count(record, 1, time, units, FOREVER, 0, counter.amount or FOREVER, period)))
  end

  local slices, place = unpack_slices(record, period), 1
  while slices[place] and slices[place].frees < frees do place = place + 1 end
  if when == 0 then place = #slices end
  local slice = slices[place]
  if units < 0 and when > 0 and place == 1 and slice and frees < slice.opened then
    return record  -- it never had that charge
  elseif slice and slice.frees - frees <= period / 60 then
    slice.units = slice.units + units
    if units > 0 then slice.opened = math.min(slice.opened, frees) end
  elseif units > 0 then
    table.insert(slices, math.max(place, 1), {frees = frees, units = units, opened = frees})
  end
  return thin(pack_slices(slices, period), period)
end

local function history(record, period)
  local charges = {}
  for i, slice in ipairs(unpack_slices(record, period)) do
    charges[i] = {time = slice.frees - period, units = slice.units, from = slice.opened - period}
  end
  return charges, (select(2, struct.unpack(RECORD, record)))
end

local function newest(record, counter)
  return select(2, struct.unpack(RECORD, record)) - counter.period
end

return {count = count, amend = amend, history = history, newest = newest, thin = thin}

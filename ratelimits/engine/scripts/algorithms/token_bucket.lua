-- A bucket that charges fill, and that drains at amount / period.
--
-- Record: the level, the drained part of its next unit (in 1/period), when that was, the
-- amount, when it was last charged, and when it was last found empty. It is kept for a period even
-- if it drains sooner, in case the rate is lowered meanwhile. Dates (dates.lua) follow. A quota has
-- them for its whole period, and any other once it has had two charges since it was empty.
--
-- A quota drains at the amount in its record, until a call, a refusal or carrying.py stores a new
-- one. Any other takes a new amount to have begun at its last call.

local RECORD = '<HI6ddI6I6I6I6'
local SIZE = 48

-- floor(a * b / c) and the remainder, exact even where a * b does not fit a double.
local function muldiv(a, b, c)
  local product = a * b
  if product < 2^52 then
    local remainder = product % c
    return (product - remainder) / c, remainder
  end
  local part = math.fmod(a, c)
  local quotient, remainder = 0, 0
  for shift = 44, 0, -11 do
    remainder = remainder * 2048 + part * (math.floor(b / 2^shift) % 2048)
    local digit = math.floor(remainder / c)
    quotient, remainder = quotient * 2048 + digit, remainder - digit * c
  end
  return (a - part) / c * b + quotient, remainder
end

local function count(stored, at, now, units, room, max_wait, amount, period)
  local size, expiry, level, part, last, its_amount, charged, emptied =
    struct.unpack(RECORD, stored, at)
  local is_quota = period >= DAY
  if expiry <= now then
    level, last = 0, now
  elseif now > last then
    local whole, rest = muldiv(now - last, is_quota and its_amount + 0.0 or amount, period)
    level, part, last = level - whole, part + rest, now
    if part >= period then level, part = level - 1, part - period end
  end
  if level <= 0 then level, part, emptied = 0, 0, last end
  if is_quota and amount ~= its_amount and level > 0 then
    expiry = math.max(last + math.min(math.ceil(level * period / amount), 2^42), charged + period)
  end
  local has_dates = level > 0 or is_quota and expiry > now
  local dated = has_dates and string.sub(stored, at + SIZE, at + size - 1) or ''

  local wait, reset = 0, 0
  if level > room then
    local whole, rest = muldiv(level - room, period, amount)
    wait = math.min(whole + math.ceil((rest - part) / amount), expiry - now)
  end
  local after = wait <= max_wait and level + units or level
  if after > 0 then
    local whole, rest = muldiv(after, period, amount)
    reset = whole + math.ceil((rest - part) / amount)
    if after > level then
      if level > 0 or is_quota or now < charged then
        local add_date = use('add_date')
        if dated == '' and level > 0 then dated = add_date('', charged, level, period, 0) end
        dated = add_date(dated, now, units, period, 0)
      end
      charged = now > charged and now or charged
      expiry = last + (reset < period and period or reset < 2^42 and reset or 2^42)
    end
    if reset > expiry - now then reset = expiry - now end
  else
    after, part = 0, 0
  end
  local record =
    struct.pack(RECORD, SIZE + #dated, expiry, after, part, last, amount, charged, emptied)
  return level, wait, reset, record .. dated, expiry, size
end

if only_count then return count end

local dates = use('dates')

-- The record with other dates. It may also get other times for `charged` and `emptied`.
local function with_times(record, dated, charged, emptied)
  local fields = {struct.unpack(RECORD, record)}
  fields[1], fields[7], fields[8] = SIZE + #dated, charged or fields[7], emptied or fields[8]
  return struct.pack(RECORD, unpack(fields, 1, 8)) .. dated
end

-- Units are not given back once the bucket has been empty, since they drained by themselves.
local function amend(record, counter, now, units, when)
  local amount, _, emptied = select(6, struct.unpack(RECORD, record))
  local has_drained = units < 0 and when > 0 and when < emptied
  local time, added = units > 0 and when > 0 and when or now, has_drained and 0 or units
  amount = counter.amount or amount + 0.0
  record = select(4, count(record, 1, time, added, FOREVER, 0, amount, counter.period))
  if units >= 0 or (has_drained and counter.period < DAY) then return record end
  local dated = string.sub(record, SIZE + 1)
  return with_times(record, dates.amend(dated, when > 0 and when or now, units))
end

-- Its level is what is left of these charges. It may also be told when it was last empty.
local function redate(record, period, charges, charged, emptied)
  return with_times(record, dates.of(charges, period), charged, emptied)
end

-- From now on it takes the refund of any charge, though it has been empty.
local function backdate(record)
  return with_times(record, string.sub(record, SIZE + 1), nil, 0)
end

local function amount_of(record)
  return select(6, struct.unpack(RECORD, record)) + 0.0
end

-- Only what is left of its charges, unless a quota is asked for those that have `drained` too.
local function history(record, period, drained)
  local _, expiry, level, part, last, amount, charged, emptied = struct.unpack(RECORD, record)
  local dated = expiry > 0 and string.sub(record, SIZE + 1) or ''
  if drained and period >= DAY then
    return dates.history(dated, math.max(level, (select(2, dates.total(dated)))), charged), expiry
  end
  local left_at = last - math.floor(part / math.max(amount, 1))  -- when it had no part drained
  local charges = dates.history(dated, level, charged)
  for _, charge in ipairs(charges) do  -- a refund may come off any that is as new as its charge
    charge.early, charge.from = charge.from, 0
    charge.left_at, charge.drains = left_at, amount / period
    charge.drains_from, charge.part = last, part / period
  end
  return charges, expiry, emptied
end

return {
  count = count, amend = amend, history = history, redate = redate, backdate = backdate,
  amount_of = amount_of,
}

-- When a record's units were charged, for a limit that takes over from it. A sliding window knows
-- that by itself. The other algorithms end their records with a DATE for each slice of time that
-- has a charge, oldest first. A usual call needs only add_date.lua.
--
-- A DATE has the Unix second of the slice's first charge, the steps from there to its last, and its
-- units. Each second has DATE_STEPS of them.

local add = use('add_date')

local dates = {}

local function take(packed, at, units)
  local first, span, had = struct.unpack(DATE, packed, at)
  local left = struct.pack(DATE, first, span, math.max(had - units, 0))
  return string.sub(packed, 1, at - 1) .. left .. string.sub(packed, at + DATE_SIZE), units - had
end

-- It comes off the newest slice that is as old as `when`, then the older ones, and then the newer.
local function refund(packed, when, units)
  local own = #packed - DATE_SIZE + 1
  while own > 0 and struct.unpack(DATE, packed, own) * 1000 > when do own = own - DATE_SIZE end
  for at = own, 1, -DATE_SIZE do
    if units > 0 then packed, units = take(packed, at, units) end
  end
  for at = own + DATE_SIZE, #packed, DATE_SIZE do
    if units > 0 then packed, units = take(packed, at, units) end
  end
  return packed
end

-- With units added at `when`, or taken back. The arguments are those of add_date.lua.
function dates.amend(packed, when, units, period, origin)
  if units < 0 then return refund(packed, when, -units) end
  return units > 0 and add(packed, when, units, period, origin) or packed
end

function dates.of(charges, period)
  local packed = ''
  for _, charge in ipairs(charges) do
    packed = dates.amend(packed, charge.time, charge.units, period, 0)
  end
  return packed
end

-- The time of the first date, if there is one, and the units of them all.
function dates.total(packed)
  local units = 0
  for at = 1, #packed, DATE_SIZE do units = units + select(3, struct.unpack(DATE, packed, at)) end
  return packed ~= '' and struct.unpack(DATE, packed) * 1000 or nil, units
end

-- The newest `total` units, as an algorithm's `history` gives them. None is later than `last`. Any
-- that have no date are with the oldest, or else at `last`.
function dates.history(packed, total, last)
  if packed == '' then return {total > 0 and {from = last, time = last, units = total} or nil} end
  local charges = {}
  for at = #packed - DATE_SIZE + 1, 1, -DATE_SIZE do
    local first, span, units = struct.unpack(DATE, packed, at)
    local second, steps = first + math.floor(span / DATE_STEPS), span % DATE_STEPS
    local time = math.min(second * 1000 + steps * DATE_STEP, last)
    units = at > 1 and math.min(units, total) or total
    if units > 0 then
      table.insert(charges, 1, {from = math.min(first * 1000, time), time = time, units = units})
    end
    total = total - units
  end
  return charges
end

return dates

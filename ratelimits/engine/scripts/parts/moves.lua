-- Where a takeover put each charge, so that a refund finds it.
--
-- A record keeps times coarsely, so its heir has a charge at another time than the caller knows,
-- and perhaps only a part of it. Moves are stored as a record beside the heir's. It has the
-- capacity that the last takeover was cut to, or infinity, and how many of the moves are from that
-- takeover. Each move then has these fields, oldest first.
--
--   from, to         when its charges were made
--   placed, units    where the heir has them, and how many
--   whole            how many there were, before the heir left off what would put it in debt
--   drains, left_at  how many a bucket had been losing in each millisecond, and until when
--   taken_at         the time of the takeover

local HEAD = '<HI6dB'
local HEAD_SIZE = 17
local MOVE = '<I6I6I6dddI6I6'
local MOVE_SIZE = 54
local MOST = 120

local _, read_call = use('arguments')

local moves = {}

local function read(packed)
  local found = {}
  for at = HEAD_SIZE + 1, #(packed or ''), MOVE_SIZE do
    local move = {}
    move.from, move.to, move.placed, move.units, move.whole, move.drains, move.left_at,
      move.taken_at = struct.unpack(MOVE, packed, at)
    found[#found + 1] = move
  end
  return found
end

local function pack(list, expiry, cut_to, own)
  local packed = ''
  for i = math.max(#list - MOST + 1, 1), #list do
    local move = list[i]
    packed = packed .. struct.pack(
      MOVE, math.max(move.from, 0), move.to, move.placed, move.units, move.whole, move.drains or 0,
      move.left_at or 0, move.taken_at)
  end
  return struct.pack(HEAD, HEAD_SIZE + #packed, expiry, cut_to, math.min(own, MOST)) .. packed
end

function moves.cut_to(packed)
  return (select(3, struct.unpack(HEAD, packed)))
end

-- The charges that the last takeover gave, those that it gives with this capacity, and the moves.
function moves.with_room(packed, capacity)
  local _, expiry, _, own = struct.unpack(HEAD, packed)
  local list, took, takes, room = read(packed), {}, {}, capacity
  for i = #list, #list - own + 1, -1 do
    local move = list[i]
    table.insert(took, 1, {time = move.placed, units = move.units})
    move.units = math.min(move.whole, room)
    table.insert(takes, 1, {time = move.placed, units = move.units})
    room = room - move.units
  end
  return took, takes, pack(list, expiry, capacity, own)
end

-- For an heir that has taken these charges, each with the fields of a move, from a source whose
-- own moves were `earlier`.
function moves.pack(charges, earlier, now, expiry)
  local list = {}
  for _, move in ipairs(read(earlier)) do
    for _, charge in ipairs(charges) do
      if charge.from <= move.placed and move.placed <= charge.to then
        move.whole = move.whole + charge.whole - math.max(charge.units, move.units)
        move.placed, move.units = charge.placed, math.min(move.units, charge.units)
        list[#list + 1] = move
        break
      end
    end
  end
  for _, charge in ipairs(charges) do charge.taken_at, list[#list + 1] = now, charge end
  return pack(list, expiry, charges.cut_to or FOREVER, #charges)
end

-- For a refund of units that were charged at `when`. Returns each amendment that the heir needs for
-- those that were moved, as {units, when}, the number of the others, and its moves afterwards.
local function refund(packed, units, when)
  local list, steps = read(packed), {}
  for _, move in ipairs(list) do
    if units > 0 and move.from <= when and when <= move.to then
      local drained = math.floor(math.max(move.left_at - when, 0) * move.drains)
      local found, held = math.min(math.max(units - drained, 0), move.whole), move.units
      move.whole = move.whole - found
      move.units = math.min(held, move.whole)
      steps[#steps + 1] = {move.units - held, move.placed}
      -- A charge from the instant of the takeover may have come after it.
      units = when >= move.taken_at and units - found or 0
    end
  end
  return steps, units, pack(list, select(2, struct.unpack(HEAD, packed)))
end

-- As an algorithm's `amend`, for a record that may have `packed` moves. Also returns those.
function moves.amend(amend, packed, record, counter, now, units, when)
  local steps, unmoved = {}, -units
  if packed and units < 0 then steps, unmoved, packed = refund(packed, -units, when) end
  local was_paid = counter.period >= DAY or not read_call().quotas_only
  if was_paid and (unmoved > 0 or #steps == 0) then steps[#steps + 1] = {-unmoved, when} end
  for _, step in ipairs(steps) do record = amend(record, counter, now, step[1], step[2]) end
  return record, packed
end

return moves

-- Where a takeover put each charge, so that a refund finds it.
--
-- A record keeps times coarsely, so its heir has a charge at another time than the caller knows,
-- and perhaps only a part of it. A move says that the charges made between `from` and `to` are at
-- `placed`, and how many `units` of them. A bucket had lost `drains` units of them in each
-- millisecond until `left_at`. Moves are stored as a record beside the heir's.
--
-- Record: the time of the takeover, and then the moves, oldest first.

local HEAD = '<HI6I6'
local HEAD_SIZE = 14
local MOVE = '<I6I6I6ddI6'
local MOVE_SIZE = 40
local MOST = 120

local moves = {}

local function read(record)
  local found = {}
  for at = HEAD_SIZE + 1, #(record or ''), MOVE_SIZE do
    local from, to, placed, units, drains, left_at = struct.unpack(MOVE, record, at)
    found[#found + 1] =
      {from = from, to = to, placed = placed, units = units, drains = drains, left_at = left_at}
  end
  return found
end

-- The record for an heir that has taken these charges, each with the fields of a move, from a
-- source that had the record `earlier`.
function moves.record(charges, earlier, now, expiry)
  local packed = {}
  local function add(move, placed, units)
    local from, drains, left_at = math.max(move.from, 0), move.drains or 0, move.left_at or 0
    table.insert(packed, struct.pack(MOVE, from, move.to, placed, units, drains, left_at))
  end
  for _, move in ipairs(read(earlier)) do
    for _, charge in ipairs(charges) do
      if charge.from <= move.placed and move.placed <= charge.to then
        add(move, charge.placed, math.min(move.units, charge.units))
        break
      end
    end
  end
  for _, charge in ipairs(charges) do add(charge, charge.placed, charge.units) end
  local kept = table.concat(packed, '', math.max(#packed - MOST + 1, 1))
  return struct.pack(HEAD, HEAD_SIZE + #kept, expiry, now) .. kept
end

-- Wraps an algorithm's `amend`, for the heir whose moves are in `record`.
function moves.follow(amend, record)
  return function(heir, counter, now, units, when)
    for _, move in ipairs(units < 0 and read(record) or {}) do
      if move.from <= when and when <= move.to then
        local drained = math.floor(math.max(move.left_at - when, 0) * move.drains)
        local part = math.max(math.min(units + drained, 0), -move.units)
        heir, units = amend(heir, counter, now, part, move.placed), units - part
        -- One from the instant of the takeover may have come after it.
        if units == 0 or when < select(3, struct.unpack(HEAD, record)) then return heir end
        break
      end
    end
    return amend(heir, counter, now, units, when)
  end
end

return moves

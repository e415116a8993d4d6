-- What was spent of one prepaid credit. allowance.lua decides how much to draw.
--
-- A refund returns only what was drawn in the call's window, and nothing if the quota alone has
-- paid since. The record lasts for 400 days after a budget last named the credit, or until the
-- credit expires. Its fields are:
--
--   spent                  in all
--   recent, last           the draws of the quota's window, and the time of its last call past it
--   window_ends            when they become `earlier`
--   earlier, earlier_last  the draws that only calls up to that time can get back
--   overage                the quota's, at the last draw

local RECORD = '<HI6ddI6I6dI6d'
local SIZE = 58

local read_counter = use('arguments')

-- `period` is the time until the quota is whole again.
local function count(stored, at, now, units, room, max_wait, _, period, row)
  local size, _, spent, recent, last, window_ends, earlier, earlier_last, overage =
    struct.unpack(RECORD, stored, at)
  local expiry = math.min(read_counter(row).ends, now + 400 * DAY)
  local reset, after = math.max(expiry - now, 0), spent
  local wait = spent > room and FOREVER or 0
  if wait <= max_wait then
    if now >= window_ends then earlier, earlier_last, recent = recent, last, 0 end
    after, recent, last, window_ends = spent + units, recent + units, now, now + period
  end
  local record = struct.pack(
    RECORD, SIZE, expiry, after, recent, last, window_ends, earlier, earlier_last, overage)
  return spent, wait, reset, record, expiry, size
end

if only_count then return count end

local function read(record)
  local _, expiry, spent, recent, last, window_ends, earlier, earlier_last, overage =
    struct.unpack(RECORD, record)
  return {
    expiry = expiry, spent = spent, recent = recent, last = last, window_ends = window_ends,
    earlier = earlier, earlier_last = earlier_last, overage = overage,
  }
end

local function pack(c)
  return struct.pack(
    RECORD, SIZE, c.expiry, c.spent, c.recent, c.last, c.window_ends, c.earlier, c.earlier_last,
    c.overage)
end

local function amend(record, _, _, units)
  local c = read(record)
  c.spent = math.max(c.spent + units, 0)
  c.recent = math.min(c.recent + math.max(units, 0), c.spent)
  c.earlier = math.min(c.earlier, c.spent)
  return pack(c)
end

-- Also returns how many units it gave back. `same_window` is false if the quota's has turned since.
-- If the quota is `of_nothing`, credits pay first for every call, however long ago that was.
local function give_back(record, now, units, when, same_window, of_nothing)
  local c, returned, in_last_window = read(record), 0, same_window
  if when > 0 and when <= c.earlier_last then
    returned = math.min(units, of_nothing and c.spent - c.recent or c.earlier)
    c.earlier = math.max(c.earlier - returned, 0)
  elseif c.window_ends <= now then
    in_last_window = when > 0
  end
  if when <= c.last and in_last_window then
    local part = math.min(units - returned, c.recent)
    c.recent, returned = c.recent - part, returned + part
  end
  returned = math.min(returned, c.spent)
  c.spent = c.spent - returned
  return pack(c), returned
end

-- What was drawn so far in this window goes back only to the calls that came before now.
local function set_aside(record, now)
  local c = read(record)
  if c.recent == 0 or now >= c.window_ends then return record end
  c.earlier, c.recent = c.earlier + c.recent, 0
  c.last = math.min(c.last, now - 1)
  c.earlier_last = c.last
  return pack(c)
end

-- Adds units that were lost. Calls from before now can get back those that are `reserved`.
local function restore(record, now, units, reserved)
  local c = read(record)
  c.spent, c.recent, c.last = c.spent + units, c.recent + reserved, now
  c.earlier = math.max(c.earlier, reserved)
  return pack(c)
end

local function last_draw(record)
  return (select(5, struct.unpack(RECORD, record)))
end

local function overage_at_draw(record)
  return (struct.unpack('<d', record, SIZE - 7))
end

local function note_overage(record, overage)
  return string.sub(record, 1, SIZE - 8) .. struct.pack('<d', overage)
end

return {
  count = count, amend = amend, give_back = give_back, set_aside = set_aside, restore = restore,
  overage_at_draw = overage_at_draw, note_overage = note_overage, last_draw = last_draw,
}

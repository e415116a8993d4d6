-- What was spent of one prepaid credit. allowance.lua decides how much to draw.
--
-- Record: the units spent, and those drawn in the quota's last two windows, each with the time of
-- its last call past the quota. A refund returns only what was drawn in the call's window, and
-- nothing if the quota alone has paid since. The record lasts for 400 days after a budget last
-- named the credit, or until the credit expires. It ends with the quota's overage at the last draw.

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

-- Also returns how many units it gave back. `same_window` is false if the quota's has turned since.
local function amend(record, _, now, units, when, same_window)
  local _, expiry, spent, recent, last, window_ends, earlier, earlier_last, overage =
    struct.unpack(RECORD, record)
  local returned, in_last_window = 0, same_window ~= false
  if window_ends <= now then in_last_window = when > 0 end
  if units > 0 then
    spent = spent + units
  elseif when > 0 and when <= earlier_last then
    returned = math.min(-units, earlier)
    earlier = earlier - returned
  elseif when <= last and in_last_window then
    returned = math.min(-units, recent)
    recent = recent - returned
  end
  returned = math.min(returned, spent)
  spent = spent - returned
  local amended = struct.pack(
    RECORD, SIZE, expiry, spent, recent, last, window_ends, earlier, earlier_last, overage)
  return amended, returned
end

-- What was drawn so far in this window goes back only to the calls that came before now.
local function set_aside(record, now)
  local _, expiry, spent, recent, last, window_ends, earlier, _, overage =
    struct.unpack(RECORD, record)
  if recent == 0 or now >= window_ends then return record end
  earlier, last = earlier + recent, math.min(last, now - 1)
  return struct.pack(RECORD, SIZE, expiry, spent, 0, last, window_ends, earlier, last, overage)
end

-- Adds units that were lost. Calls from before now can get back those that are `reserved`.
local function restore(record, now, units, reserved)
  local _, expiry, spent, recent, _, window_ends, earlier, earlier_last, overage =
    struct.unpack(RECORD, record)
  spent, recent, earlier = spent + units, recent + reserved, math.max(earlier, reserved)
  return struct.pack(
    RECORD, SIZE, expiry, spent, recent, now, window_ends, earlier, earlier_last, overage)
end

local function lower(record, units)
  local _, expiry, spent, recent, last, window_ends, earlier, earlier_last, overage =
    struct.unpack(RECORD, record)
  spent = spent - units
  recent, earlier = math.min(recent, spent), math.min(earlier, spent)
  return struct.pack(
    RECORD, SIZE, expiry, spent, recent, last, window_ends, earlier, earlier_last, overage)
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
  count = count, amend = amend, set_aside = set_aside, overage_at_draw = overage_at_draw,
  note_overage = note_overage, restore = restore, lower = lower, last_draw = last_draw,
}

-- Wraps a quota's `count`, to serve past its amount: from credits first, and then as overage.
--
-- The credits' rows and records follow the quota's, soonest expiry first. Units that a credit pays
-- for are not charged to the quota, so whatever the quota holds past its amount is overage.

local read_counter, read_call = use('arguments')
local credit = algorithm(CREDIT)

-- A time before every draw.
local LONG_AGO = 1

local function read_credits(quota, stored, at, now)
  local credits = {}
  for i = 1, quota.extras - 1 do
    local one = read_counter(quota.row + i * ROW_SIZE)
    local spent, _, reset, record, expiry, size =
      credit.count(stored, at, now, 0, FOREVER, -1, one.amount, 0, one.row)
    one.spent, one.reset, one.record, one.expiry = spent, reset, record, expiry
    one.left = reset > 0 and math.max(one.amount - spent, 0) or 0
    credits[i], at = one, at + size
  end
  return credits, at
end

local function left_of(credits)
  local left = 0
  for _, one in ipairs(credits) do left = left + one.left end
  return left
end

-- The part of the overage that came after the credits. One that was granted later paid later.
local function since_last_draw(credits, overage)
  local earlier = 0
  for _, one in ipairs(credits) do
    earlier = math.max(earlier, credit.overage_at_draw(one.record))
  end
  return math.max(overage - earlier, 0)
end

local function drawn_since(credits, time)
  for _, one in ipairs(credits) do
    if credit.last_draw(one.record) >= time then return true end
  end
  return false
end

-- Each of these returns how many of the units the credits took, or took back.
local function draw(credits, units, now, quota_reset, overage)
  local drawn = 0
  for _, one in ipairs(credits) do
    local part = math.min(units - drawn, one.left)
    if drawn > 0 then one.record = credit.set_aside(one.record, now) end  -- a newer grant has paid
    one.record =
      select(4, credit.count(one.record, 1, now, part, FOREVER, 0, 0, quota_reset, one.row))
    if part > 0 then one.record = credit.note_overage(one.record, overage) end
    one.moved, one.left, drawn = part, one.left - part, drawn + part
  end
  return drawn
end

local function give_back(credits, units, now, since, same_window, of_nothing)
  local returned = 0
  for i = #credits, 1, -1 do
    local one, part = credits[i], 0
    one.record, part =
      credit.give_back(one.record, now, units - returned, since, same_window, of_nothing)
    one.moved, one.left, returned = -part, one.left + (one.reset > 0 and part or 0), returned + part
  end
  return returned
end

return function(count)
  return function(stored, at, now, units, room, max_wait, amount, period, row)
    local call, quota = read_call(), read_counter(row)
    local slides = quota.kind == SLIDING_LOG or quota.kind == SLIDING_WINDOW
    local function charge(some, refunds_newest)
      return count(stored, at, now, some, FOREVER, 0, amount, period, row, false, refunds_newest)
    end
    local function look(within)
      return count(stored, at, now, 0, within, -1, amount, period, row)
    end
    local function still_counts(used)  -- the charge that is refunded
      if slides then return call.since == 0 or call.since + period > now end
      return charge(units) + units < used
    end
    local function over(used) return math.max(used - quota.capacity, 0) end

    local before, wait, reset, record, expiry, size, more = look(FOREVER)
    local credits, following = read_credits(quota, stored, at + size, now)
    local free, after, paid = math.max(quota.capacity - before, 0), before, 0
    local need, prepaid, refunds_newest = quota.capacity - room, left_of(credits), false

    if need > free + prepaid + math.max(quota.overage - over(before), 0) then
      room = room + prepaid + quota.overage
      wait = room < 0 and FOREVER or select(2, look(room))
    elseif max_wait >= 0 then
      if units < 0 then  -- in reverse: overage, credits, quota
        local same_window = before == 0 or still_counts(before)
        local latest = since_last_draw(credits, over(before))
        local rest = -units - (same_window and math.min(-units, latest) or 0)
        -- An earlier refund may have had this charge's credits, and left its own units instead.
        refunds_newest = slides and same_window and drawn_since(credits, now - period)
        paid = -give_back(credits, rest, now, call.since, same_window, quota.capacity == 0)
        -- For the same reason its units may be among the draws that were set aside.
        local missing = paid - units - before
        local in_window = quota.kind == FIXED_WINDOW and call.since >= now + reset - period
        if missing > 0 and paid < 0 and in_window then
          paid = paid - give_back(credits, missing, now, LONG_AGO, false)
        end
      elseif call.mode < RESTORE and units > 0 then
        -- The amount has been raised since they last paid, or the bucket has drained.
        local has_room = free > 0 and not slides and (quota.kind == FIXED_WINDOW or before == 0)
        for _, one in ipairs(has_room and credits or {}) do
          one.record = credit.set_aside(one.record, now)
        end
        if units > free then
          local window = quota.kind == FIXED_WINDOW and math.max(reset, 1) or period
          paid = draw(credits, units - free, now, window, over(before))
        end
      end
      local _
      after, _, reset, record, expiry, _, more = charge(units - paid, refunds_newest)
      after = after + units - paid
      -- Credits alone have paid so far, and this overage is what their calls get back first.
      local is_first = quota.capacity + before == 0 and after > 0
      if is_first and not slides and drawn_since(credits, now - period) then
        record = algorithm(quota.kind).backdate(record)
      end
    end

    more = more or {}
    more.prepaid = paid
    more.used, more.notes = after, {{SPLIT, quota.number, before, after, quota.capacity, paid}}
    for _, one in ipairs(credits) do
      table.insert(more.notes, {CREDIT_READING, one.number, one.spent, one.reset, one.moved or 0})
      record, expiry = record .. one.record, math.max(expiry, one.expiry)
    end
    -- The caller adds `units` to this, and takes the rest of the capacity as what is left.
    local used = math.min(after, quota.capacity) - left_of(credits)
    if wait == 0 and max_wait >= 0 then used = used - units end
    return used, wait, reset, record, expiry, following - at, more
  end
end

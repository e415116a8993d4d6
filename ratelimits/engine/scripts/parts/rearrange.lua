-- Arranges a key that another budget wrote last: a part of this one, or this one before an edit.
--
-- Counters of one family count the same traffic, over different periods or by different algorithms.
-- When a budget has the whole of a family, any other record of that family belongs to a limit that
-- was replaced. That record is retired: it refuses nothing, but it is charged until its window
-- ends, so going back to the old limit finds everything that was spent meanwhile. What credits pay
-- for is charged to no retired quota.

local read_counter, read_call = use('arguments')

local UNKNOWN = 1  -- the expiry of a key that may exist

local function read_entry(directory, at, record)
  local name, family, seconds, retired = struct.unpack(ENTRY, directory, at)
  return {
    name = name, id = math.floor(name / KINDS), family = family, period = seconds * 1000,
    retired = retired * 1000, record = record,
  }
end

local function split(records, at, trailing)
  local found = {}
  while at + #found * trailing <= #records do
    local size = struct.unpack(RECORD_HEAD, records, at)
    found[#found + 1], at = string.sub(records, at, at + size - 1), at + size
  end
  return found, at
end

local function expiry_of(entry)
  return entry.retired > 0 and entry.retired or select(2, struct.unpack(RECORD_HEAD, entry.record))
end

-- Whether it is a quota that drains at an amount that has been edited since.
local function has_another_amount(entry, now)
  local amount_of = entry.period >= DAY and algorithm(entry.counter.kind).amount_of
  return amount_of and expiry_of(entry) > now and amount_of(entry.record) ~= entry.counter.amount
end

-- Returns the entries, the key's expiry and its shape.
local function parse(stored)
  if string.byte(stored) >= 0x80 then return use('messagepack').entries(stored), UNKNOWN, 0 end
  local entries, by_name, records, directory = {}, {}, split(stored, HEADER_SIZE + 1, ENTRY_SIZE)
  for i, record in ipairs(records) do
    local entry = read_entry(stored, directory + (i - 1) * ENTRY_SIZE, record)
    if entry.name % KINDS > MOVES then
      by_name[entry.name - MOVES].moves = record
    else
      entries[#entries + 1], by_name[entry.name] = entry, entry
    end
  end
  return entries, struct.unpack(HEADER, stored)
end

-- Returns the value without its header, its shape and its expiry.
local function join(entries, shape, now)
  local records, directory, latest = '', '', 0
  for _, entry in ipairs(entries) do
    records, latest = records .. entry.record, math.max(latest, (expiry_of(entry)))
    directory = directory
      .. struct.pack(ENTRY, entry.name, entry.family, entry.period / 1000, entry.retired / 1000)
    if entry.retired > 0 then shape = 0 end  -- no budget may pass it by
  end
  for _, entry in ipairs(entries) do
    if entry.moves and select(2, struct.unpack(RECORD_HEAD, entry.moves)) > now then
      records = records .. entry.moves
      directory = directory .. struct.pack(ENTRY, entry.name + MOVES, 0, 0, 0)
    end
  end
  return records .. directory, shape, latest
end

return function(key, shape, first_row, last_row, stored, now)
  local call = read_call()
  local found, old_expiry, old_shape = parse(stored)
  local by_name, by_id, own, whole, by_row, charged, prepaid = {}, {}, {}, {}, {}, {}, {}
  for _, entry in ipairs(found) do by_name[entry.name] = entry end

  local edited = false
  for row = first_row, last_row, ROW_SIZE do
    local counter = read_counter(row)
    local wanted = read_entry(ARGV[1], last_row + ROW_SIZE + #own * ENTRY_SIZE)
    local entry = by_name[wanted.name]
    if entry and (entry.retired == 0 or use('carry').can_return(entry, now)) then
      edited = edited or entry.retired > 0 or entry.family ~= wanted.family
      entry.family, entry.retired = wanted.family, 0
    else
      edited, entry = true, wanted
    end
    own[#own + 1], by_id[entry.id], entry.counter = entry, entry, counter
    whole[entry.family], by_row[row] = counter.whole, entry
  end
  for _, entry in ipairs(found) do  -- each limit that is replaced now
    if not entry.counter and entry.retired == 0 and whole[entry.family] then
      use('carry').catch_up(own, entry, now)
    end
  end
  local rewrite = {moves = {}}
  for _, entry in ipairs(own) do
    if entry.anew or not entry.record then
      entry.record, entry.moves =
        use('carry').first_record(entry, found, by_id, now, call.mode == RESTORE)
    elseif call.mode < RESTORE then
      if entry.moves and use('moves').cut_to(entry.moves) < entry.counter.capacity then
        edited, entry.record, entry.moves = true, use('carry').take_more(entry, now)
      end
      if has_another_amount(entry, now) then
        edited, entry.record = true, select(4, use('look')(entry.counter)(entry.record, now))
      end
    end
    if call.afresh then entry.moves = nil end
    by_name[entry.name], rewrite.moves[entry.counter.row] = entry, entry.moves
  end

  local entries, arranged = {unpack(own)}, struct.pack(HEADER, 0, 0)
  for _, entry in ipairs(own) do arranged = arranged .. entry.record end
  for _, entry in ipairs(found) do
    local replaced = whole[entry.family] or (entry.retired > 0 and whole[entry.family] ~= nil)
    if by_name[entry.name].counter or entry.taken then
      -- It is among `own`.
    elseif (replaced and call.mode == RESET) or (by_id[entry.id] and call.afresh) then
      edited = true
    elseif replaced and entry.retired == 0 then
      edited, entries[#entries + 1] = true, use('carry').retire(entry, now)
    elseif expiry_of(entry) > now or (call.mode >= CHARGE and entry.retired == 0) then
      entries[#entries + 1] = entry
    end
  end

  if edited and call.mode ~= PEEK then  -- a refusal must not leave it for the old record to expire
    local body, new_shape, expiry = join(entries, shape, now)
    use('keys').save(now, key, body, new_shape, expiry, old_expiry)
    old_expiry = UNKNOWN
  end

  function rewrite.charged(row, units, more)
    local entry = by_row[row]
    local family = entry.family
    entry.moves = more.moves or entry.moves
    if call.mode < RESTORE and whole[family] then
      charged[family], prepaid[family] = units, (prepaid[family] or 0) + (more.prepaid or 0)
    end
  end
  function rewrite.close(records)
    for i, record in ipairs((split(records, 1, 0))) do own[i].record = record end
    for _, entry in ipairs(entries) do
      local units = entry.retired > 0 and charged[entry.family] or 0
      if units ~= 0 and entry.period >= DAY then units = units - prepaid[entry.family] end
      if units ~= 0 then use('carry').charge(entry, now, units, call.since) end
    end
    -- A charge to one meter leaves the records in the order that requests read them.
    local same = call.mode >= CHARGE and not edited and #entries == #found
    local body, new_shape, expiry =
      join(same and found or entries, same and old_shape or shape, now)
    return body, new_shape, expiry, old_expiry
  end
  return arranged, rewrite
end

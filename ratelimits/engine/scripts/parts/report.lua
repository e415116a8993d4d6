-- What a call has beyond a plain yes: its refusal, its notes, and its writes to sorted sets.

return function(mode)
  local report, writes = {notes = ''}, {}
  local longest, bearable = 0, FOREVER

  local function note(what, number, first, second, third, fourth)
    local packed = struct.pack(NOTE, what, number, first, second, third, fourth or 0)
    report.notes = report.notes .. packed
  end

  -- The counter with the longest wait is shown. The call may be held only if every one allows it.
  local function refuse(number, max_delay, left, wait, reset)
    bearable = math.min(bearable, max_delay)
    if wait <= longest then return end
    longest = wait
    function report.refusal(now)
      if wait == FOREVER then
        return struct.pack(REPLY, NEVER_FITS, number, left, reset, 0, now, 0, 0)
      end
      return struct.pack(REPLY, REFUSED, number, left, reset, wait, now, bearable, 0)
    end
  end

  function report.add(row, passes, used, left, wait, reset, more)
    local number, kind, role, _, _, _, _, _, max_delay = struct.unpack(ROW, ARGV[1], row)
    more = more or {}
    if mode == PEEK or mode == RESTORE then
      local withheld = more.withheld or 0
      note(READING, number, (more.used or used) - withheld, reset, withheld, more.raised)
    elseif role == SHADOW and not passes then
      note(SHADOWED, number, 0, 0, 0)
    end
    if more.frees then note(FREES, number, more.frees, 0, 0) end
    if more.withheld then note(WITHHELD, number, more.withheld, 0, 0) end
    if more.kept then note(KEPT, number, more.kept, 0, 0) end
    for _, fields in ipairs(more.notes or {}) do note(unpack(fields)) end
    for _, command in ipairs(more.writes or {}) do writes[#writes + 1] = command end
    if role ~= SHADOW and not passes then
      local holds = not more.queue_full and (kind == CONCURRENCY and 1 or wait) <= max_delay
      refuse(number, holds and max_delay or 0, left, wait, reset)
    end
  end

  function report.commit()
    for _, command in ipairs(writes) do redis.call(unpack(command)) end
  end

  return report
end

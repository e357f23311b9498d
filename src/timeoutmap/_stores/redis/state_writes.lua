-- The steps that write for a rule runner. This follows map_saving.lua.

-- Each part is a stamp, a span and keys, a line each. The reply is the clock, and the keys that
-- were absent or overdue; or if the batch is too late, the clock alone.
function steps.refresh(sent_us, ...)
  if clock_us - sent_us > LATE_MS * 1000 then return {clock_us} end
  local missed, has_overdue = {}, call('ZCOUNT', DUE, '-inf', '(' .. int(now)) > 0
  for _, part in ipairs({...}) do
    local names = split(part)
    local made_us, span = table.remove(names, 1), number(table.remove(names, 1))
    local seen = math.floor(math.min(made_us, clock_us) / 1000) - meta.skew
    local age, seen_text, wall_text = since(seen), int(seen), int(wall)
    local deadline, heard = int(now - age + span), many('HMGET', SEEN, names)
    local old, deadlines, hearing, count = has_overdue and many('ZMSCORE', DUE, names) or {}, {}, {}, 0
    for i = 1, #names do
      local name, before = names[i], heard[i]
      if not before or old[i] and number(old[i]) < now then
        missed[#missed + 1] = name
      elseif age <= span and (before <= seen_text or before > wall_text) then
        count = count + 2
        deadlines[count - 1], deadlines[count], hearing[count - 1], hearing[count] = deadline, name, name, seen_text
      end
    end
    many('ZADD', DUE, deadlines)
    many('HSET', SEEN, hearing)
  end
  save()
  return {clock_us, concat(missed, '\n')}
end

-- A revision is a line that begins with "K". Its parts ("P"), its removals ("X") and the counts that
-- it adds to ("N") follow it.
function steps.revise(text)
  local answers, fits, gone, deadlines, seens, values = {}, false, {}, {}, {}, {}
  local function put(name, value, deadline, seen)
    if value == '' then gone[#gone + 1] = name return end
    local n = #values
    deadlines[n + 1], deadlines[n + 2], seens[n + 1], seens[n + 2] = deadline, name, name, seen
    values[n + 1], values[n + 2] = name, value
  end
  for letter, name, rest in string.gmatch(text, '(%u)([^\t]+)\t([^\n]*)') do
    if letter == 'K' then
      local old, new, deadline, line, old_tag, new_tag = match(rest, '(.-)\t(.-)\t(.-)\t(.-)\t(.-)\t(.*)')
      local found = call('HGET', VALUES, name) or ''
      fits = found == old
      answers[#answers + 1] = (fits or found == new) and '1' or '0'
      if fits and new ~= old then put(name, new, deadline, as_text[wall]) end
      if fits and line ~= '' then log('C', name, as_text[wall], line) end
      if fits and old_tag ~= new_tag then
        if old_tag ~= '' then call('ZREM', TAGS, old_tag .. ' ' .. name) end
        if new_tag ~= '' then call('ZADD', TAGS, 0, new_tag .. ' ' .. name) end
      end
    elseif fits and letter == 'P' then
      put(name, match(rest, '(.-)\t(.-)\t(.*)'))
    elseif fits and letter == 'N' then
      meta[name] = meta[name] + 1
    elseif fits then
      removals[name] = number(call('ZMSCORE', REMOVALS, name)[1])
      remember(name, number(rest))
    end
  end
  delete(gone)
  many('ZADD', DUE, deadlines)
  many('HSET', SEEN, seens)
  many('HSET', VALUES, values)
  save()
  return concat(answers)
end

return finish()

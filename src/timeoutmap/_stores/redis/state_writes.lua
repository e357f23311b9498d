-- The steps that write for a rule runner. This follows map_saving.lua.
-- The rule is that of sql/rule.py, which explains it.

-- Each line is a stamp, a span and a `seen_at`, and then keys, each after a tab. The reply is the
-- clock, and the keys that were missed; or if the batch is too late, the clock alone.
function steps.refresh(sent_us, text)
  if clock_us - sent_us > LATE_MS * 1000 then return {clock_us} end
  local names, whens, count, wants_own = {}, {}, 0, false
  for made_us, span, seen_at, keys in string.gmatch(text, '(%d+) (%S+) (%d+)([^\n]*)') do
    local seen = math.floor(math.min(made_us, clock_us) / 1000) - meta.skew
    if seen_at ~= '0' then seen = math.min(seen, seen_at) end
    local when = {seen = seen, age = since(seen), span = number(span)}
    wants_own = wants_own or when.span == OWN_SPAN
    for name in string.gmatch(keys, '[^\t]+') do
      count = count + 1
      names[count], whens[count] = name, when
    end
  end
  local heard, owns = many('HMGET', SEEN, names), wants_own and many('HMGET', OWN, names)
  local old = call('ZCOUNT', DUE, '-inf', '(' .. int(least_live)) > 0 and many('ZMSCORE', DUE, names) or {}
  local missed, latest, deadlines, hearing, n = {}, {}, {}, {}, 0
  for i = 1, count do
    local name, when = names[i], whens[i]
    local before, is_own = latest[name] or number(heard[i]), when.span == OWN_SPAN
    if not before or old[i] and number(old[i]) < least_live or is_own and not owns[i] or before > wall then
      missed[#missed + 1] = name
    elseif before <= when.seen and (is_own or when.age <= when.span) then
      n, latest[name] = n + 2, when.seen
      deadlines[n - 1], deadlines[n] = as_text[now - when.age + (is_own and owns[i] or when.span)], name
      hearing[n - 1], hearing[n] = name, as_text[when.seen]
    end
  end
  many('ZADD', DUE, deadlines)
  many('HSET', SEEN, hearing)
  save()
  return {clock_us, concat(missed, '\n')}
end

-- The revisions come as JSON, since reading their long texts with patterns takes Lua far longer.
function steps.revise(text)
  local revisions, answers, heads, names, parts = cjson.decode(text), {}, {}, {}, {}
  for i, revision in ipairs(revisions) do heads[i] = revision[1] end
  for i, found in ipairs(many('HMGET', VALUES, heads)) do
    local name, old, new, deadline, line, own_parts, removed, old_tag, new_tag, counted, further_lines, new_pauses = unpack(revisions[i])
    found = found or ''
    answers[i] = (found == old or found == new) and '1' or '0'
    if found == old then
      for _, part in ipairs(own_parts) do parts[#parts + 1] = part end
      if new ~= old then parts[#parts + 1] = {name, new, deadline, wall, 0, cjson.null} end
      if line ~= '' then
        log('C', name, as_text[wall], line)
        for _, further in ipairs(further_lines) do log('C', name, as_text[wall], further) end
      end
      if old_tag ~= new_tag then
        if old_tag ~= '' then call('ZREM', TAGS, old_tag .. ' ' .. name) end
        if new_tag ~= '' then call('ZADD', TAGS, 0, new_tag .. ' ' .. name) end
      end
      if new_pauses ~= '' then meta.pauses = new_pauses end
      for _, count in ipairs(counted) do meta[count] = meta[count] + 1 end
      for _, removal in ipairs(removed) do
        removals[removal[1]] = number(call('ZMSCORE', REMOVALS, removal[1])[1])
        remember(removal[1], removal[2])
      end
    end
  end

  for _, part in ipairs(parts) do
    if part[6] ~= cjson.null then names[#names + 1] = part[1] end
  end
  local heard, place = many('HMGET', SEEN, names), 0
  local gone, deadlines, seens, values, spans, spanless, n = {}, {}, {}, {}, {}, {}, 0
  for _, part in ipairs(parts) do
    local name, value, deadline, seen, span, seen_before = unpack(part)
    if seen_before ~= cjson.null then
      place = place + 1
      local stored_seen = number(heard[place])
      if stored_seen and stored_seen ~= seen_before and stored_seen > seen then
        if value == '' then value = call('HGET', VALUES, name) end
        seen, deadline = stored_seen, now - since(stored_seen) + span
      end
      if span == 0 then spanless[#spanless + 1] = name
      else spans[#spans + 1], spans[#spans + 2] = name, as_text[span] end
    end
    if value == '' then gone[#gone + 1] = name else
      n = n + 2
      deadlines[n - 1], deadlines[n], seens[n - 1], seens[n] = as_text[deadline], name, name, as_text[seen]
      values[n - 1], values[n] = name, value
    end
  end
  delete(gone)
  many('HDEL', OWN, spanless)
  many('HSET', OWN, spans)
  many('ZADD', DUE, deadlines)
  many('HSET', SEEN, seens)
  many('HSET', VALUES, values)
  save()
  return concat(answers)
end

return finish()
